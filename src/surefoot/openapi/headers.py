"""The description of every header that Surefoot reads or writes.

The OpenAPI document and the manual's header tables are both generated from these.
"""

from collections.abc import Iterable

from surefoot.openapi.references import Json, add_component, resolve

REQUEST_HEADERS = {
    "Idempotency-Key": "Makes a retry safe: the same request with the same key gets the first "
    "answer again. Use a new random value, such as a UUID, for each new request.",
    "If-Match": "The `ETag` that was read. If the resource has changed since, the answer is 412 "
    "and nothing is written.",
    "If-None-Match": "The `ETag` of a copy. If that is still current, the answer is 304.",
    "Prefer": "`respond-async` asks for a 202 at once, and lets each item of a batch stand alone. "
    "`wait=N` waits at most N seconds for an operation's result.",
    "X-Api-Version": "A hint for the handler. The path alone decides the version.",
    "X-Request-Id": "Names the request in logs, if it matches `[A-Za-z0-9._-]{1,128}`.",
    "X-Forwarded-For": "The client's address. Read only from trusted proxies.",
    "Accept": "Prefer `application/problem+json` to get errors as RFC 9457.",
}

RESPONSE_HEADERS = {
    "X-Request-Id": "The id of this request in the logs: the client's own, or a new one.",
    "X-RateLimit-Limit": "Requests allowed in a window, by the limit nearest to running out.",
    "X-RateLimit-Remaining": "Requests left in that window.",
    "X-RateLimit-Reset": "When that window ends, in UTC.",
    "RateLimit-Policy": 'Each limit that applies, such as `"default";q=600;w=60`.',
    "Retry-After": "Seconds to wait before the next try, or the next poll of an operation.",
    "Idempotent-Replayed": "`true` on the stored answer to an earlier request with this key.",
    "ETag": "A strong tag, for `If-Match` and `If-None-Match`.",
    "Location": "The URL of the new resource or operation, where the route gives one.",
    "Preference-Applied": "`respond-async`, on a 202 that was asked for.",
    "Cache-Control": "`no-store`, unless the route allows caching, which is always `private` "
    "where it is authenticated.",
    "Vary": "`Accept, Accept-Encoding, Authorization`, the header or `Cookie` that holds the "
    "route's credential, and whatever the app adds.",
    "Deprecation": "Sent by a deprecated route, and for a `page` above 10,000 (RFC 9745).",
    "Sunset": "When a deprecated route may stop answering (RFC 8594).",
    "Link": "With `Deprecation`: where to read more, or for a deep page the cursor endpoint.",
    "Allow": "Every method of the path, on a 405 and in the answer to OPTIONS.",
    "Accept-Patch": "The media type to send, when a PATCH is refused with 415.",
    "WWW-Authenticate": "How to authenticate, as the app's security scheme has it.",
}

RATE_LIMIT_HEADERS = tuple(name for name in RESPONSE_HEADERS if "RateLimit" in name)

_STRING = r'(?:[ !#-\[\]-~]|\\["\\])*'
_PARAMETER = rf'; *[a-z*][a-z0-9_.*-]*(?:=(?:"{_STRING}"|[!#-+\--:<-~]+))?'
_SCHEMAS: dict[str, Json] = {
    "X-RateLimit-Limit": {"type": "integer", "minimum": 1},
    "X-RateLimit-Remaining": {"type": "integer", "minimum": 0},
    "X-RateLimit-Reset": {"type": "string", "format": "date-time"},
    "Retry-After": {"type": "integer", "minimum": 1},
    # A key is either bare text, or a quoted RFC 8941 string that may have parameters.
    "Idempotency-Key": {
        "type": "string",
        "minLength": 1,
        "maxLength": 255,
        "pattern": rf'^(?:[!#-~][ -~]*|" *(?:[!#-\[\]-~]|\\["\\]){_STRING}"(?:{_PARAMETER})*)$',
    },
}


def header_parameter(name: str, required: bool = False) -> Json:
    return {"name": name, "in": "header", "required": required} | _header(name, REQUEST_HEADERS)


def find_header(document: Json, operation: Json, name: str) -> Json | None:
    """Return the operation's parameter for a request header, if it already has one."""
    parameters: list[Json] = operation.get("parameters", [])
    for parameter in parameters:
        found = resolve(document, parameter)
        if (found.get("in"), found.get("name", "").lower()) == ("header", name.lower()):
            return parameter
    return None


def add_headers(document: Json, response: Json, names: Iterable[str]) -> None:
    """Add headers to a response's description, except those that the app has described itself."""
    headers = response.setdefault("headers", {})
    own = {name.lower() for name in headers}
    for name in names:
        if name.lower() not in own:
            header = _header(name, RESPONSE_HEADERS) | {"required": name == "X-Request-Id"}
            headers[name] = add_component(document, "headers", name, header)


def _header(name: str, registry: dict[str, str]) -> Json:
    return {"description": registry[name], "schema": {"type": "string", **_SCHEMAS.get(name, {})}}
