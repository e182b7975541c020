"""Describing a route's error responses in the OpenAPI document."""

from collections.abc import Iterator

from surefoot.core.errors import ApiError, ErrorCode, Registry, general_code, status_phrase
from surefoot.core.limits import Limits
from surefoot.openapi import facts, schemas
from surefoot.openapi.headers import RATE_LIMIT_HEADERS, add_headers
from surefoot.openapi.references import Json, add_component, add_paragraph, resolve
from surefoot.rest import media
from surefoot.web.routes import SAFE_METHODS, RouteInfo

ERROR_CODES = "x-error-codes"

# The headers that only one status has.
_HEADERS = {"401": ["WWW-Authenticate"], "415": ["Accept-Patch"]}


def add_failures(
    document: Json,
    operation: Json,
    info: RouteInfo,
    method: str,
    errors: Registry,
    envelope: bool,
    limits: Limits,
) -> None:
    """Add a response for each error status that the route can return, and list its error codes."""
    responses = operation["responses"]
    raised = [*_protection_errors(info, method, limits), *info.policy.errors]
    if envelope:
        # With the envelope, invalid input gets a 400, so FastAPI's 422 never happens.
        if "HTTPValidationError" in str(responses.get("422")):
            del responses["422"]
        own = [int(status) for status in responses if status.isdigit() and int(status) >= 400]
        raised = [*map(general_code, own), *_http_errors(operation, info, method), *raised]

    by_status: dict[str, dict[str, ErrorCode]] = {}
    for code in raised:
        if entry := errors.entry(ApiError(code)):
            by_status.setdefault(str(entry.status or 500), {})[entry.code] = entry
    operation[ERROR_CODES] = {status: sorted(by_status[status]) for status in sorted(by_status)}
    if envelope:
        # Add a catch-all response, because a handler may raise an error that it never declared.
        for status in ["default", *(status for status in responses if status in ("4XX", "5XX"))]:
            by_status[status] = {}

    for status, entries in by_status.items():
        codes = ", ".join(f"`{code}`" for code in sorted(entries))
        general = _error_response(document, status, envelope)
        if status in responses:
            responses[status] = _merged(resolve(document, responses[status]), general)
            add_paragraph(responses[status], codes)
        else:
            if not envelope:
                # The app may also return this status itself, with a body of any type.
                general["content"]["*/*"] = {}
            name = schemas.pascal_case(general["description"])
            reference = add_component(document, "responses", name, general)
            responses[status] = reference | ({"description": codes} if codes else {})


def _protection_errors(info: RouteInfo, method: str, limits: Limits) -> Iterator[str]:
    """Yield the error codes that Surefoot can return with or without the envelope.

    Rate limits are listed even if a setting has switched them off, so that this setting does not
    change the document.
    """
    if info.policy.rate_limited is not False:
        yield "RATE_LIMIT_EXCEEDED"
        own = [rule.limits for rule in info.policy.limits if not rule.observes]
        if any(each.may_be_monthly for each in (limits, *own)):
            yield "QUOTA_EXCEEDED"
        if any(cost not in (None, 1) for cost in info.policy.costs):
            yield "VALIDATION_FAILED"
    yield "DEPENDENCY_UNAVAILABLE"
    if facts.paging_parameters(info):
        yield "VALIDATION_FAILED"
    if not info.is_keyed(method):
        return
    yield "IDEMPOTENCY_KEY_INVALID"
    if not info.policy.guests:
        yield "IDEMPOTENCY_SCOPE_MISSING"
    if info.policy.key == "required":
        yield "IDEMPOTENCY_KEY_REQUIRED"
    if info.can_scope_keys:
        yield from ("IDEMPOTENT_IN_FLIGHT", "IDEMPOTENT_RESULT_UNAVAILABLE")
        yield from ("IDEMPOTENT_REQUEST_MISMATCH", "PAYLOAD_TOO_LARGE", "INTERNAL_ERROR")
        if info.commits_on_success:
            # Surefoot commits the session, and a deferred constraint may make that commit fail.
            yield "CONFLICT"
        yield "IDEMPOTENT_OUTCOME_UNKNOWN"


def _http_errors(operation: Json, info: RouteInfo, method: str) -> Iterator[str]:
    """Return the general error codes that a route can return when the envelope is on."""
    writes, has_body = method not in SAFE_METHODS, "requestBody" in operation
    is_guarded = bool(info.is_authenticated or operation.get("security"))
    possible = {
        "VALIDATION_FAILED": has_body or operation.get("parameters"),
        "MALFORMED_REQUEST": has_body,
        "UNAUTHENTICATED": is_guarded,
        "FORBIDDEN": is_guarded,
        "RESOURCE_NOT_FOUND": "{" in info.template,
        "NOT_ACCEPTABLE": info.gives or not writes,
        "CONFLICT": writes,
        # Any write can get a 412: one that cannot check `If-Match` refuses the header.
        "PRECONDITION_FAILED": writes or "304" in operation["responses"],
        "PAYLOAD_TOO_LARGE": writes or has_body,
        "URI_TOO_LONG": True,
        "UNSUPPORTED_MEDIA_TYPE": info.takes,
        "PRECONDITION_REQUIRED": info.requires_if_match_on(frozenset([method])),
        "INTERNAL_ERROR": True,
    }
    return (code for code, is_possible in possible.items() if is_possible)


def _error_response(document: Json, status: str, envelope: bool) -> Json:
    content = {media.PROBLEM: {"schema": schemas.problem(document)}}
    if envelope:
        content = {media.JSON: {"schema": schemas.error_envelope(document)}, **content}
    response = {
        "description": status_phrase(int(status)) if status.isdigit() else "Any other error",
        "content": content,
    }
    # Any error may be a replay, and may have `Retry-After`, because an app can register a retryable
    # code with any status.
    names = ["X-Request-Id", *RATE_LIMIT_HEADERS, "Retry-After", "Idempotent-Replayed"]
    if envelope:
        names += ["Cache-Control", *_HEADERS.get(status, ())]
    add_headers(document, response, names)
    return response


def _merged(own: Json, general: Json) -> Json:
    """Combine an error response that the app has declared with Surefoot's general one.

    The app's description and headers win. Surefoot's body schemas win, because Surefoot renders
    those bodies.
    """
    return own | {
        "headers": general["headers"] | own.get("headers", {}),
        "content": own.get("content", {}) | general["content"],
    }
