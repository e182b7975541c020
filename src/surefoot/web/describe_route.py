"""`describe_route`, which works out the `RouteInfo` of a FastAPI route."""

from typing import Any

from fastapi import params
from fastapi.routing import APIRoute
from fastapi.security import OAuth2PasswordRequestForm
from starlette.responses import Response

from surefoot.core.errors import ConfigurationError
from surefoot.idempotency.decision import Rerun
from surefoot.rest import media
from surefoot.rest.answers import WithMeta
from surefoot.rest.deprecation import SINCE_ALWAYS
from surefoot.service import Service
from surefoot.web import compat
from surefoot.web.conditional import read_if_match
from surefoot.web.dependencies import read_derived_key
from surefoot.web.dependency_tree import Wiring
from surefoot.web.policy import Policy
from surefoot.web.routes import SAFE_METHODS, RouteInfo


def describe_route(
    declared: APIRoute,
    route: Any,
    wiring: Wiring,
    service: Service,
    *,
    template: str,
    policy: Policy,
    own_policy: Policy,
) -> RouteInfo:
    """Return the facts about a route, or raise if it sets a key option but takes no key.

    `declared` is the route as the app wrote it, and `route` is the object that serves it where its
    router is included. `policy` merges the policies of the app, the routers and the route, while
    `own_policy` is the route's alone.
    """
    sessions, model = wiring.sessions, route.response_model
    gives_tokens = any(
        isinstance(node.call, type) and issubclass(node.call, OAuth2PasswordRequestForm)
        for node in wiring.handler_side
    )
    info = RouteInfo(
        route,
        template,
        frozenset(route.methods),
        policy,
        has_gates=True,
        has_envelope=_or_default(policy.envelope, not gives_tokens),
        takes=_request_media_types(route),
        gives=_response_media_types(route),
        needs_content_type=bool(compat.option(route, "strict_content_type", True)),
        has_own_decoding=type(declared).get_route_handler is not APIRoute.get_route_handler,
        max_body_size=policy.max_body_size or compat.option(route, "max_body_size"),
        deprecation=policy.deprecated or (SINCE_ALWAYS if route.deprecated else None),
        response_model=model,
        has_meta=isinstance(model, type) and issubclass(model, WithMeta),
        evaluates_if_match=any(node.call is read_if_match for node in wiring.handler_side),
        is_authenticated=bool(wiring.authenticators),
        credentials=wiring.credentials(),
        query_names=wiring.query_names(of_authentication=False),
        authentication_query_names=wiring.query_names(of_authentication=True),
        meaningful_headers=wiring.meaningful_headers(),
        authentication_headers=wiring.authentication_headers(),
        guest_credentials=wiring.guest_credentials(),
        asks_for_key=bool(own_policy.needing_key()) or wiring.uses(read_derived_key),
        sessions=sessions,
        rerun=Rerun.of(bool(sessions), policy.outside_effects, policy.rerun_safe),
        commits_on_success=_or_default(policy.commit_on_success, service.commit_on_success),
        exits_late=bool(wiring.exit_late),
        may_commit_late=wiring.may_commit_late,
        has_background_tasks=wiring.has_background_tasks,
    )
    option = own_policy.needing_key()
    if option and not any(map(info.is_keyed, info.methods)) and compat.KEEPS_ROUTERS:
        raise ConfigurationError(f"{info} sets {option}=, but takes no key; remove it.")
    return info


def _or_default(stated: bool | None, default: bool) -> bool:
    return default if stated is None else stated


def _request_media_types(route: Any) -> tuple[str, ...]:
    """Return the media types that the body may have. Empty if it has none, or may have any."""
    if route.body_field is None:
        return ()
    declared = route.body_field.field_info
    if isinstance(declared, params.Form):
        return media.FORM_TYPES
    takes_anything = declared.annotation in (bytes, bytes | None, str, str | None)
    if takes_anything and declared.media_type == "application/json":
        return ()
    documented = (route.openapi_extra or {}).get("requestBody", {}).get("content", ())
    return (declared.media_type.lower(), *documented)


def _response_media_types(route: Any) -> tuple[str, ...]:
    """Return the media types of a successful response. Empty if they are not known beforehand."""
    documented = [
        media_type
        for status, response in route.responses.items()
        if str(status).startswith("2")
        for media_type in response.get("content", ())
    ]
    if "*/*" in documented:
        # The route may produce any type, so only the response itself can be compared with Accept.
        return ()
    returned = compat.get_typed_return_annotation(route.endpoint)
    response_class = compat.option(route, "response_class")
    is_undeclared = route.response_field is None and response_class is not route.response_class
    if isinstance(returned, type) and issubclass(returned, Response):
        response_class = returned
    elif compat.option(route, "is_json_stream"):
        return ("application/jsonl", *documented)
    elif route.status_code in (204, 205):
        return ()
    elif is_undeclared and route.methods <= SAFE_METHODS:
        # The handler may return any kind of response. A read can be compared with Accept after it
        # has run. A write must be refused before it runs, so it is assumed to use the default.
        return ()
    return (response_class.media_type, *documented) if response_class.media_type else (*documented,)
