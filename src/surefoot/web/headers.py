"""The outermost middleware, which adds the headers that every response has."""

from collections.abc import Awaitable, Callable, Iterable

from surefoot.core.logs import request_id
from surefoot.rest.asgi import App, Headers, Message, Receive, Scope, Send
from surefoot.web import caching
from surefoot.web.request import REQUEST_KEY, RequestInfo

# The app's own values for these headers are dropped. The server adds a Date, and Surefoot an
# X-Request-Id, so the app's would be duplicates.
_DROPPED = frozenset({b"date", b"server", b"x-powered-by", b"x-request-id"})


def with_headers(app: App, envelope: bool) -> Callable[..., Awaitable[None]]:
    """Wrap `app` in this middleware. The result is a method, to use as a class's `__call__`."""

    async def call(_self: object, scope: Scope, receive: Receive, send: Send) -> None:
        # A request to a mounted app has already been through the parent app's middleware.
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
            # Enter `pending` even if the request has no Idempotency-Key yet, because the app's
            # middleware may add or rename that header.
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
        # An exception skips this reset on purpose, so that the server's log record of it has the
        # request id.
        request_id.reset(token)
        del scope[REQUEST_KEY]
        return None

    return call


def _complete(own: Iterable[tuple[bytes, bytes]], request: RequestInfo) -> Headers:
    """Return the response's final headers, given the ones that the app has set."""
    route = request.route
    # In protection-only mode, only a route that declares `deprecated` in its policy gets the
    # deprecation headers.
    if route and route.deprecation and (request.envelope or route.policy.deprecated):
        own = route.deprecation.add_to(own)
    if not request.envelope:
        # In protection-only mode the app's own headers win, including its request id.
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
