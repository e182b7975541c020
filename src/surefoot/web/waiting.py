"""The stage after a 202 is committed, or replayed: waiting for the operation's own answer.

The answer that is stored for the idempotency key stays the 202. It has a private header, which no
client sees, so that a retry waits for the same operation.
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
    """Return the operation's result or error, yet to be rendered, or None to send the 202."""
    if (asked := accepted.header(_WAIT)) is None or request.route is None:
        return None
    accepted.headers = accepted.without(_WAIT)
    id, length, began = asked.decode().split()
    # A retry waits only for what is left of the first request's wait. If it waited anew, a client
    # whose timeout is shorter than the wait would never get its 202. After the first wait, further
    # periods of the same length follow, and a retry waits until the current one ends.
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
