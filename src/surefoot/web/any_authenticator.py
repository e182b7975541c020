"""A route that accepts a caller from any of a service's `authenticate` dependencies."""

from collections.abc import Sequence
from typing import Any

from fastapi.routing import APIRoute
from starlette.types import Message, Receive, Scope, Send

from surefoot.web.exchange import exchange_of


class AnyAuthenticatorRoute(APIRoute):
    """Tries one copy of the route for each authenticator, until one finds the caller's operation.

    The authenticators cannot be dependencies of a single route, because the first to refuse a
    request would shut out the callers of all the others.
    """

    # The copies of this route for the second and later authenticators.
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
            # If any authenticator knows the caller, send its 404 rather than another's 401.
            if best is None or request.caller is not None:
                best = trial
            if trial.is_final(request.caller is not None):
                best = trial
                break
        assert best is not None
        await best.refuse()


class _Trial:
    """The ASGI `send` for one copy of the route. It sends a success, and holds a failure back."""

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
        """Whether this failure stands, so that no further authenticator is tried.

        Trying another must not get round a rate limit, or hide an outage.
        """
        code = getattr(self.error, "code", None)
        if is_authenticated:
            return code != "RESOURCE_NOT_FOUND"
        return code in ("RATE_LIMIT_EXCEEDED", "DEPENDENCY_UNAVAILABLE")

    async def refuse(self) -> None:
        """Raise or send the failure that was held back."""
        if self.error is not None:
            raise self.error
        for message in self._held:
            await self._send(message)
