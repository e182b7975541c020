"""The operations that a request starts, and its 202."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin
from urllib.parse import quote

from pydantic import ValidationError

from surefoot.core.caller import Caller
from surefoot.core.errors import MAX_VIOLATIONS, ApiError, ConfigurationError, invalid
from surefoot.core.items import InvalidItem, set_item_aside
from surefoot.operations.definitions import Definition
from surefoot.operations.runner import Runner
from surefoot.operations.sealing import Starter
from surefoot.operations.starting import Started
from surefoot.operations.states import RETRY_AFTER, Accepted
from surefoot.rest.answers import Answer
from surefoot.rest.prefer import read_preferences
from surefoot.rest.violations import describe
from surefoot.web.request import RequestInfo
from surefoot.web.routes import RouteInfo
from surefoot.web.waiting import ask_to_wait


class RequestOperations:
    """What one request has to do with operations: who starts them, and which it has started."""

    def __init__(self, runner: Runner, request: RequestInfo, has_authentication: bool) -> None:
        self.runner = runner
        self.store = runner.store
        self.started: list[Started] = []
        self._request = request
        self._has_authentication = has_authentication
        self._invalid_items: list[InvalidItem] = []

    def starter_for(self, caller: Caller | None) -> Starter:
        """Return the owner of an operation. It is anonymous only if the service has no login."""
        request = self._request
        if (caller or request.caller) is None and self._has_authentication:
            raise ApiError("UNAUTHENTICATED", "An operation needs an authenticated caller.")
        # The status URL is on the installed app, even if a mounted app starts the operation.
        root_path = quote((request.root_path or "").rstrip("/"))
        return Starter(request.caller, request.realm, root_path).on_behalf_of(caller)

    def allow_async_batch(self, response_model: Any) -> None:
        """If the answer will be a 202, let a batch's invalid items fail without failing the rest.

        Call it before the body is validated, for a route that `may_accept`.
        """
        if response_model is Accepted or self._prefers_async():
            set_item_aside.set(self._set_aside)

    def refuse_if_items_are_lost(self) -> None:
        """Fail the request if the handler has not passed an invalid item on to an operation."""
        for item in self._invalid_items:
            if not item.is_taken:
                raise item.refusal

    async def announce(self, answer: Answer, route: RouteInfo) -> None:
        """Turn the answer into a 202 if its body is the `Accepted` of a started operation.

        A handler that starts an operation and returns something else keeps its own status.
        """
        try:
            accepted = Accepted.model_validate_json(answer.body or b"")
        except ValidationError:
            return
        for started in self.started:
            if started.id != accepted.operation_id:
                continue
            if not await started.exists(self.store):
                raise RuntimeError("The handler answers with an operation that was rolled back.")
            answer.status = 202
            answer.headers = [
                *answer.without(b"location", b"retry-after", b"preference-applied"),
                (b"location", accepted.status_url.encode()),
                (b"retry-after", RETRY_AFTER.encode()),
            ]
            if started.wait:
                _require_declared(started.definition, route)
                ask_to_wait(answer, started.id, started.wait)
            elif self._prefers_async():
                answer.headers.append((b"preference-applied", b"respond-async"))

    def _prefers_async(self) -> bool:
        return read_preferences(self._request.header(b"prefer")).respond_async

    def _set_aside(self, index: int, content: Any, faults: list[Any]) -> InvalidItem:
        body = {"requests": [*[None] * index, content]}
        violations = [
            describe({**fault, "loc": ("body", "requests", index, *fault["loc"])}, body)
            for fault in faults[:MAX_VIOLATIONS]
        ]
        self._invalid_items.append(item := InvalidItem(invalid(violations)))
        return item


def _require_declared(definition: Definition, route: RouteInfo) -> None:
    """Require the route to declare the operation's result type, which is what its client gets."""
    result_type, response_model = definition.result_type, route.response_model
    if route.source.response_model_include or route.source.response_model_exclude:
        raise ConfigurationError(
            f"{route} waits for an operation, whose result it could not filter. Drop its "
            "response_model_include or _exclude, and have the operation return a narrower type."
        )
    declared = list(_members(response_model))
    if response_model is None or Any in declared:
        return
    if not all(member in declared for member in _members(result_type)):
        name = getattr(result_type, "__name__", result_type)
        raise ConfigurationError(
            f"{route} waits for an operation that returns {name}, which is not among its own "
            "return types. Annotate the operation `-> Result` and the route `-> Result | Accepted`."
        )


def _members(annotation: Any) -> Iterator[Any]:
    """Yield the types in a union, or the one type if the annotation is no union."""
    if get_origin(annotation) is Annotated:
        yield from _members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    else:
        yield annotation
