"""A request that starts an operation: whose it is, and its 202."""

from typing import TYPE_CHECKING
from urllib.parse import quote

from pydantic import ValidationError

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError
from surefoot.http.answers import Answer
from surefoot.operations.sealing import Starter
from surefoot.operations.states import RETRY_AFTER, Accepted

if TYPE_CHECKING:
    from surefoot.http.exchange import Exchange


def starter_of(exchange: "Exchange", caller: Caller | None = None) -> Starter:
    """Only a service with no authentication at all has anonymous operations."""
    if (caller or exchange.caller) is None and exchange.setup.authenticators:
        raise ApiError("UNAUTHENTICATED", "An operation needs an authenticated caller.")
    # The routes of operations are on the outermost app, whichever mounted one starts them.
    root_path = exchange.scope.get("root_path", "").removesuffix(exchange.site.prefix)
    starter = Starter(exchange.caller, exchange.realm, quote(root_path.rstrip("/")))
    return starter.on_behalf_of(caller)


def announce(exchange: "Exchange", answer: Answer) -> None:
    """A handler that starts one on the side, and returns something else, keeps its own status."""
    try:
        accepted = Accepted.model_validate_json(answer.body or b"")
    except ValidationError:
        return
    if accepted.operation_id in exchange.started:
        answer.status = 202
        answer.headers = [
            *answer.without(b"location", b"retry-after"),
            (b"location", accepted.status_url.encode()),
            (b"retry-after", RETRY_AFTER.encode()),
        ]
