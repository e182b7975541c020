"""The stage after a 202 is committed, or replayed: waiting for the operation's own answer.

The key's stored answer stays the 202. A header in it, which no client sees, says to wait.
"""

import time

from pydantic_core import to_json

from surefoot.core.errors import Failure
from surefoot.operations.runner import Runner
from surefoot.rest import media
from surefoot.rest.answers import Answer
from surefoot.rest.prefer import read_preferences
from surefoot.web.request import RequestInfo

_WAIT = b"surefoot-wait"
_OF_THE_202 = (b"location", b"retry-after", b"content-type", b"content-length")


def ask_to_wait(answer: Answer, id: str, seconds: float) -> None:
    answer.headers.append((_WAIT, f"{id} {seconds} {time.time()}".encode()))


async def wait_for_answer(accepted: Answer, request: RequestInfo, runner: Runner) -> Answer | None:
    """The operation's result or error, yet to be rendered. None means that the 202 stands."""
    if (asked := accepted.header(_WAIT)) is None or request.route is None:
        return None
    accepted.headers = accepted.without(_WAIT)
    id, length, began = asked.decode().split()
    # A retry ends with the wait that it joins, or a client with a shorter time-out would never
    # get its 202. One that comes later joins the next wait of that length.
    longest = float(length) - max(time.time() - float(began), 0) % float(length)
    prefers = read_preferences(request.header(b"prefer"))
    seconds = longest if prefers.wait is None else min(longest, prefers.wait)
    outcome = (await runner.waiters.wait(id, seconds) if seconds else None) or {}
    headers = accepted.without(*_OF_THE_202)
    if "result" in outcome:
        status = request.route.source.status_code or 200
        if status in (204, 205):
            return Answer(status, headers)
        body = to_json(outcome["result"], inf_nan_mode="null")
        return Answer(status, [*headers, (b"content-type", media.JSON.encode())], body)
    if outcome.get("http"):
        status, own_headers = outcome["http"]
        failure = Failure(status, **outcome["error"], headers=own_headers).final()
        return Answer(status, headers, b"", failure)
    if prefers.respond_async:
        accepted.headers.append((b"preference-applied", b"respond-async"))
    return None
