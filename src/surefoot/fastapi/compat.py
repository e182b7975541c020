"""All that Surefoot knows of FastAPI's insides: routers, dependency trees and exit stacks."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, params
from fastapi.dependencies.models import (
    Dependant,
    _get_computed_scope,
    _get_oauth_scopes,
    _get_security_scheme,
    _is_async_gen_callable,
    _is_coroutine_callable,
    _is_gen_callable,
    _is_security_scheme,
    _uses_scopes,
)
from fastapi.dependencies.utils import (
    _get_flat_fields_from_params,
    _get_param_aliases,
    get_dependant,
    get_typed_signature,
    get_validation_alias,
)
from fastapi.routing import RouteContext, _IncludedRouter
from starlette._utils import get_route_path
from starlette.types import Scope

__all__ = ["Dependant", "get_dependant", "get_route_path"]


def routers_under(router: APIRouter) -> Iterator[APIRouter]:
    yield router
    for route in router.routes:
        if isinstance(route, _IncludedRouter):
            yield from routers_under(route.original_router)


def routes_stamp(routers: list[APIRouter]) -> int:
    """Changes whenever a route is added to any of these."""
    stamp = 0
    for router in routers:
        stamp += router._routes_version + len(router.routes)
    return stamp


def served_by(context: RouteContext) -> Any:
    """The object whose `app` serves this route. Each inclusion of a router has its own."""
    return context._effective_route


def with_overrides(dependant: Dependant, overrides: Mapping[Any, Any]) -> Dependant:
    """The tree as it will run. An overridden node keeps its `call`, as FastAPI looks it up."""
    if dependant.call in overrides:
        substitute = get_dependant(
            path=dependant.path or "",
            call=overrides[dependant.call],
            name=dependant.name,
            own_oauth_scopes=dependant.own_oauth_scopes,
            parent_oauth_scopes=dependant.parent_oauth_scopes,
            scope=dependant.scope,
            concurrency=dependant.concurrency,
        )
        dependant = replace(substitute, call=dependant.call)
    children = [with_overrides(child, overrides) for child in dependant.dependencies]
    return replace(dependant, dependencies=children)


def marker(dependant: Dependant) -> params.Security:
    """A declaration that shares the dependant's cached value, so that it still runs once."""
    limit = dependant.concurrency
    return params.Security(
        dependant.call,
        use_cache=dependant.use_cache,
        scope=dependant.scope,
        scopes=_get_oauth_scopes(dependant=dependant) if _uses_scopes(dependant=dependant) else [],
        max_concurrency=limit.max_concurrency if limit else None,
        _concurrency=limit,
    )


def declare(
    function: Callable[..., Any], parameters: list[inspect.Parameter]
) -> Callable[..., Any]:
    """Give a function its dependencies. FastAPI reads them again when a test overrides any."""
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return function


def parameters_after_first(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(get_typed_signature(function).parameters.values())[1:]


def header_names(dependant: Dependant) -> Iterator[bytes]:
    for declared in dependant.header_params:
        convert = getattr(declared.field_info, "convert_underscores", True)
        for field in _get_flat_fields_from_params([declared]):
            convert_field = getattr(field.field_info, "convert_underscores", convert)
            for _, name in _get_param_aliases(field, convert_underscores=convert_field):
                yield name.lower().encode("latin-1")


def query_names(dependant: Dependant) -> Iterator[str]:
    return map(get_validation_alias, _get_flat_fields_from_params(dependant.query_params))


def response_class(route: Any) -> Any:
    return _unwrap_default(route.response_class)


def needs_content_type(route: Any) -> bool:
    return bool(_unwrap_default(route.strict_content_type))


def _unwrap_default(option: Any) -> Any:
    """Where a route does not set an option, FastAPI keeps the default in a placeholder."""
    return getattr(option, "value", option)


def walk(
    nodes: Iterable[Dependant], skip: Callable[[Dependant], bool] | None = None
) -> Iterator[Dependant]:
    """Each node, after all that it depends on."""
    for node in nodes:
        if skip is None or not skip(node):
            yield from walk(node.dependencies, skip)
            yield node


def security_schemes(dependants: Iterable[Dependant]) -> list[Any]:
    """The schemes themselves, which a dependant's `call` may only wrap."""
    return [_get_security_scheme(dependant=d) for d in dependants if is_security_scheme(d)]


def is_security_scheme(dependant: Dependant) -> bool:
    return _is_security_scheme(dependant=dependant)


def exits_after_response(dependant: Dependant) -> bool:
    return _get_computed_scope(dependant=dependant) == "request"


def reads_request(dependant: Dependant) -> bool:
    return any(
        (
            *(dependant.path_params, dependant.query_params, dependant.header_params),
            *(dependant.cookie_params, dependant.body_params, dependant.request_param_name),
            *(dependant.http_connection_param_name, dependant.background_tasks_param_name),
        )
    )


def needs_only_dependencies(dependant: Dependant) -> bool:
    """Whether it takes nothing but the request and other dependencies' values."""
    return not (
        reads_request(replace(dependant, request_param_name=None))
        or dependant.websocket_param_name
        or dependant.response_param_name
        or dependant.security_scopes_param_name
    )


def is_simply_awaited(dependant: Dependant) -> bool:
    """Whether FastAPI does no more than `await call(...)`: no thread, teardown or limit."""
    call = dependant.call
    return (
        _is_coroutine_callable(call)
        and not (_is_gen_callable(call) or _is_async_gen_callable(call))
        and dependant.concurrency is None
        and dependant.scope != "lifespan"
    )


def at_teardown(scope: Scope, close: Callable[[], Awaitable[None]]) -> None:
    """Await `close` as if it ended a `yield` dependency."""
    scope["fastapi_inner_astack"].push_async_callback(close)


def before_teardown(scope: Scope, note: Callable[[BaseException | None], None]) -> None:
    """Call `note` once the response and its background tasks end, before `yield` dependencies."""
    if stack := scope.get("fastapi_inner_astack"):
        stack.push(lambda _type, error, _traceback: note(error))
