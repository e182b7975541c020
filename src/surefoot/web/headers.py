"""The outermost layer: the headers that every response has, whichever middleware sends it."""

from collections.abc import Awaitable, Callable, Iterable

from surefoot.core.logs import request_id
from surefoot.rest.asgi import App, Headers, Message, Receive, Scope, Send
from surefoot.web import caching
from surefoot.web.request import REQUEST_KEY, RequestInfo

# The server sends its own Date, and would send the app's as well.
_DROPPED = frozenset({b"date", b"server", b"x-powered-by", b"x-request-id"})


def with_headers(app: App, envelope: bool) -> Callable[..., Awaitable[None]]:
    """Put this layer around `app`. It gives a method, to be the `__call__` of the app's class."""

    async def call(_self: object, scope: Scope, receive: Receive, send: Send) -> None:
        # A mounted app's request has passed the layer of the app above it.
        if scope["type"] != "http" or REQUEST_KEY in scope:
            return await app(scope, receive, send)
        scope[REQUEST_KEY] = request = RequestInfo(scope, receive, envelope)
        pending = request.pending

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                pending.is_too_late = True
                if pending.attempt is not None:
                    await pending.response_starts(message["status"])
                message["headers"] = _complete(message.get("headers", ()), request)
            await send(message)

        token = request_id.set(request.id.decode())
        try:
            # It is entered for every request, as middleware may add or rename the key's header.
            with pending:
                await app(scope, receive, send_with_headers)
            if pending.attempt is not None:
                await pending.request_ends(None)
        except Exception as error:
            await pending.request_ends(error)
            if error is not request.refusal:
                raise
        finally:
            pending.is_too_late = True
            if pending.attempt is not None:
                pending.attempt.close()
        # After an exception it stays set, so that the server's own log record has it.
        request_id.reset(token)
        del scope[REQUEST_KEY]
        return None

    return call


def _complete(own: Iterable[tuple[bytes, bytes]], request: RequestInfo) -> Headers:
    route = request.route
    # An app that has clients gets these headers only where it asks for them.
    if route and route.deprecation and (request.envelope or route.policy.deprecated):
        own = route.deprecation.add_to(own)
    if not request.envelope:
        # An app that has clients keeps its own headers, a request id among them.
        names = {name for name, _ in own}
        return [*own, *(header for header in request.reply_headers if header[0] not in names)]
    is_private = request.caller is not None or request.offers_credentials()
    headers, vary, controls = [], b"", []
    for header in own:
        name = header[0].lower()
        if name == b"vary":
            vary += header[1] + b","
        elif name == b"cache-control":
            controls.append(header[1])
        elif name not in _DROPPED and not (is_private and name in caching.FOR_SHARED_CACHES):
            headers.append(header)
    control = b", ".join(controls) or b"no-store"
    if controls and is_private:
        control = caching.make_private(control)
    vary = caching.merge_vary(vary, route.credentials if route else ())
    return [*headers, (b"cache-control", control), (b"vary", vary), *request.reply_headers]
