"""A route that serves the callers of each of a service's ways to authenticate."""

from collections.abc import Sequence
from typing import Any

from fastapi.routing import APIRoute
from starlette.types import Message, Receive, Scope, Send

from surefoot.web.exchange import exchange_of


class AnyAuthenticatorRoute(APIRoute):
    """One route for each way to authenticate, tried in turn until one finds the operation.

    As dependencies of a single route, the first to refuse would shut out the callers of the rest.
    """

    others: Sequence[Any] = ()

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, best = exchange_of(scope).request, None
        for route in (self, *self.others):
            request.caller, trial = None, _Trial(send)
            try:
                await APIRoute.handle(route, scope, receive, trial.send)
            except Exception as error:
                if trial.is_served:
                    raise
                trial.error = error
            if trial.is_served:
                return
            # One who is known by any way is told 404, not the 401 of another way.
            if best is None or request.caller is not None:
                best = trial
            if trial.is_final(request.caller is not None):
                best = trial
                break
        assert best is not None
        await best.refuse()


class _Trial:
    """Lets a success through, and holds a failure back."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._held: list[Message] = []
        self.is_served = False
        self.error: Exception | None = None

    async def send(self, message: Message) -> None:
        self.is_served |= message["type"] == "http.response.start" and message["status"] < 300
        if self.is_served:
            await self._send(message)
        else:
            self._held.append(message)

    def is_final(self, is_authenticated: bool) -> bool:
        """No other way may get round a rate limit, or hide an outage."""
        code = getattr(self.error, "code", None)
        if is_authenticated:
            return code != "RESOURCE_NOT_FOUND"
        return code in ("RATE_LIMIT_EXCEEDED", "DEPENDENCY_UNAVAILABLE")

    async def refuse(self) -> None:
        if self.error is not None:
            raise self.error
        for message in self._held:
            await self._send(message)
