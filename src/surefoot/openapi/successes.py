"""Describing a route's successful responses in the OpenAPI document."""

from copy import deepcopy

from starlette.responses import FileResponse, Response, StreamingResponse

from surefoot.openapi import facts, schemas
from surefoot.openapi.headers import (
    RATE_LIMIT_HEADERS,
    add_headers,
    find_header,
    header_parameter,
)
from surefoot.openapi.references import Json, resolve
from surefoot.operations.states import Accepted
from surefoot.rest import media
from surefoot.rest.answers import WithMeta
from surefoot.web import compat
from surefoot.web.operations import download_operation_file
from surefoot.web.routes import RouteInfo

_HEADERS = {"201": ["Location"], "202": ["Location", "Retry-After"]}


def amend_successes(
    document: Json, operation: Json, info: RouteInfo, method: str, envelope: bool
) -> None:
    """Add the envelope and Surefoot's headers to the 2xx and 3xx responses, and add a 304."""
    responses = operation["responses"]
    if Accepted in facts.response_models(info):
        _move_accepted(document, responses, str(info.source.status_code or 200))
        _describe_prefer(
            document, operation, can_return_result=len(facts.response_models(info)) > 1
        )
    names = ["X-Request-Id", *(RATE_LIMIT_HEADERS if info.policy.rate_limited is not False else ())]
    if info.is_keyed(method) and info.can_scope_keys:
        names.append("Idempotent-Replayed")
    if "page" in facts.paging_parameters(info):
        names += ["Deprecation", "Link"]
    for status in [status for status in responses if status[0] in "23"]:
        responses[status] = response = deepcopy(resolve(document, responses[status]))
        if not envelope:
            if info.source.endpoint is download_operation_file:
                _list_as_binary(response)
            add_headers(document, response, [*names, *(_HEADERS["202"] if status == "202" else ())])
            continue
        has_etag = (
            status[0] == "2"
            and info.has_envelope
            and _envelop(document, response, info)
            and status != "202"
        )
        _list_as_binary(response)
        caching = ["Cache-Control", *(["ETag"] if has_etag else [])]
        add_headers(document, response, [*names, *caching, *_HEADERS.get(status, ())])
        if has_etag and status == "200" and method in ("GET", "HEAD"):
            unchanged = responses.setdefault("304", {"description": "Not Modified"})
            add_headers(document, unchanged, [*names, *caching])


def _list_as_binary(response: Json) -> None:
    """List a `*/*` body as binary too, because a generated client would otherwise discard it."""
    if list(response.get("content", ())) == ["*/*"]:
        binary = {"schema": {"type": "string", "format": "binary"}}
        response["content"] = {"application/octet-stream": binary, **response["content"]}


def _move_accepted(document: Json, responses: Json, declared: str) -> None:
    """Move `Accepted` from the route's `declared` status to 202, with which it is really sent."""
    body = responses.get(declared, {}).get("content", {}).get(media.JSON, {})
    schema = body.get("schema", {})
    for member in schema.get("anyOf", [schema]) if declared != "202" else ():
        if resolve(document, member).get("title") == Accepted.__name__:
            started = responses.setdefault("202", {"description": "An operation was started."})
            started.setdefault("content", {}).setdefault(
                media.JSON, {"schema": {"$ref": member["$ref"]}}
            )
            others = [other for other in schema.get("anyOf", ()) if other is not member]
            body["schema"] = others[0] if len(others) == 1 else {"anyOf": others}
            if not others:
                del responses[declared]


def _describe_prefer(document: Json, operation: Json, can_return_result: bool) -> None:
    if "202" in operation["responses"]:
        add_headers(document, operation["responses"]["202"], ["Preference-Applied"])
    if can_return_result and find_header(document, operation, "Prefer") is None:
        operation.setdefault("parameters", []).append(header_parameter("Prefer"))


def _envelop(document: Json, response: Json, info: RouteInfo) -> bool:
    """Put the envelope around a response's JSON schema, and adjust its examples and links.

    Return False if the response has no JSON body that would get an envelope.
    """
    content, route = response.get("content", {}), info.source
    if (body := content.get(media.JSON)) is None:
        return False
    response_class = compat.get_typed_return_annotation(route.endpoint)
    if not facts.is_subclass(response_class, Response):
        response_class = compat.option(route, "response_class")
    if response_class.media_type != media.JSON and not any(body.values()):
        # FastAPI lists a JSON body even if the handler is annotated with another response class.
        del content[media.JSON]
        content.update({} if content else {response_class.media_type or "*/*": {}})
        return False
    if issubclass(response_class, StreamingResponse | FileResponse):
        return False

    data = {key: value for key, value in body.get("schema", {}).items() if key != "title"}
    has_meta = any(facts.is_subclass(model, WithMeta) for model in facts.response_models(info))
    body["schema"] = schemas.envelope(document, data, has_meta, schemas.pascal_case(route.name))
    examples = [(body, "example"), *((each, "value") for each in body.get("examples", {}).values())]
    for holder, key in examples:
        if key in holder:
            own = holder[key] if info.has_meta else {"data": holder[key], "meta": {}}
            holder[key] = {"success": True, **own}
    for link in response.get("links", {}).values() if not info.has_meta else ():
        for name, value in link.get("parameters", {}).items():
            if isinstance(value, str):
                link["parameters"][name] = value.replace("$response.body#", "$response.body#/data")
    return True
