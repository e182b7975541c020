"""Reading a request's idempotency key, and hashing the request to compare it with a retry."""

from starlette.requests import cookie_parser

from surefoot.core.errors import ApiError
from surefoot.core.keyring import Keyring
from surefoot.idempotency.decision import KeyedRequest
from surefoot.idempotency.fingerprint import digest_fields, digest_query
from surefoot.idempotency.keys import SHORTEST_GUEST_KEY, ScopedKey, parse_key
from surefoot.rest.asgi import Scope
from surefoot.web.request import RequestInfo
from surefoot.web.routes import RouteInfo, RouteTable


def read_key(request: RequestInfo, route: RouteInfo) -> str | None:
    """Return the request's idempotency key, or None if it has none or the route ignores keys."""
    if not route.is_keyed(request.method):
        return None
    if b"idempotency-key" not in request.headers:
        if route.policy.key == "required":
            raise ApiError("IDEMPOTENCY_KEY_REQUIRED")
        return None
    return parse_key(request.header_lines(b"idempotency-key"))


def refusal_of_anonymous(key: str, route: RouteInfo) -> ApiError | None:
    """Return the error for an anonymous caller who sends this key, or None if it is allowed."""
    if not route.policy.guests:
        return ApiError("IDEMPOTENCY_SCOPE_MISSING")
    if len(key) < SHORTEST_GUEST_KEY:
        return ApiError(
            "IDEMPOTENCY_KEY_INVALID",
            f"Without authentication, Idempotency-Key needs {SHORTEST_GUEST_KEY} characters or "
            "more. Use a random value, such as a UUID.",
        )
    return None


def describe_keyed(
    request: RequestInfo,
    scope: Scope,
    table: RouteTable,
    keyring: Keyring,
    *,
    key: str,
    body_digest: bytes,
    default_ttl: float,
) -> KeyedRequest:
    """Tie the key to its caller and use case, and hash what a retry must repeat."""
    route, caller = request.route, request.caller
    assert route is not None
    named = f"{request.method} {route.template}"
    use_case = route.policy.use_case or table.use_cases.get(named, named)
    # Leave the root path out, because two gateways may serve one service under different roots.
    path = scope["path"].removeprefix(scope.get("app_root_path", scope.get("root_path", "")))
    query = scope["query_string"]
    parts = (
        request.method,
        path,
        digest_query(query) if query else b"",
        _digest_headers(request, route.meaningful_headers),
        body_digest,
    )
    hashes: tuple[bytes, ...] = (keyring.digest("request", *parts),)
    if route.authentication_headers or table.is_under_host:
        host = (request.header(b"host") or "").partition(":")[0] if table.is_under_host else ""
        further = _digest_headers(request, route.authentication_headers), host.lower()
        # Storage version 1 hashed neither these headers nor the host. Its hash stays in the list,
        # so that its records still match.
        hashes = (keyring.digest("request", *parts, *further), *hashes)
    if caller is None:
        whole = keyring.digest("guest", hashes[0], *_guest_credentials(request, route))
        scoped = ScopedKey.of_guest(keyring, use_case, key, whole)
    else:
        scoped = ScopedKey(keyring, caller, use_case, key, request.realm)
    return KeyedRequest(
        scoped,
        hashes=hashes,
        ttl=route.policy.ttl or default_ttl,
        rerun=route.rerun,
    )


def _guest_credentials(request: RequestInfo, route: RouteInfo) -> list[str]:
    """Return the credentials that an anonymous caller has sent in headers and cookies.

    A credential in the query is left out, because the request's hash covers the whole query.
    """
    cookies = cookie_parser(request.header(b"cookie") or "")
    return [
        cookies.get(name, "") if place == "cookie" else request.header(name.lower().encode()) or ""
        for place, name in route.guest_credentials
        if place != "query"
    ]


def _digest_headers(request: RequestInfo, names: tuple[bytes, ...]) -> bytes:
    sent = [(name.decode(), request.headers[name]) for name in names if name in request.headers]
    return digest_fields(sent) if sent else b""
