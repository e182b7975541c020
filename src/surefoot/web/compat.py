"""Everything that Surefoot relies on in FastAPI's undocumented routers and dependency trees.

A "node" is a `Dependant`: FastAPI's record of one dependency, its parameters and its own
dependencies. `selfcheck.py` proves at start-up that these functions suit the installed FastAPI.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args

from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from surefoot.core.compat import routes_version, shared_limit
from surefoot.core.errors import ConfigurationError

try:
    from fastapi import APIRouter, Request, __version__, params
    from fastapi.dependencies import utils
    from fastapi.dependencies.models import Dependant
    from fastapi.dependencies.utils import (
        get_typed_return_annotation,
        get_typed_signature,
        solve_dependencies,
    )
    from fastapi.security.base import SecurityBase
except ImportError as error:
    raise ConfigurationError(
        f"This FastAPI has moved something that Surefoot needs ({error}). Upgrade Surefoot."
    ) from error

__all__ = ["Dependant", "get_typed_return_annotation", "get_typed_signature"]


def unsupported(reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"Surefoot cannot protect routes on FastAPI {__version__}: {reason}. "
        "Upgrade Surefoot, or go back to the FastAPI that you had."
    )


# Routers

_RELEASE = tuple(map(int, __version__.split(".")[:2]))
# Older releases copy an included router's routes; newer ones keep the router itself.
KEEPS_ROUTERS = _RELEASE >= (0, 137)
_ANSWERS_HEAD = _RELEASE >= (0, 170)


def served_routes(routes: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each route as it was declared, paired with the object whose `app` serves it."""
    for route in routes:
        if not hasattr(route, "original_router"):
            yield route, route
            continue
        # Each inclusion of a router has its own context for each route.
        for context in route.effective_route_contexts():
            declared = context.original_route
            if context.starlette_route is None and not hasattr(context, "app"):
                context.app = partial(type(declared).handle, declared)
                declared.handle = partial(_handle_through_app, declared)
            yield declared, context.starlette_route or context


async def _handle_through_app(route: Any, scope: Scope, receive: Receive, send: Send) -> None:
    """Serve an included route through its context's `app`, so that Surefoot can wrap that.

    In the first FastAPI releases that keep routers, an included route has no `app` of its own.
    """
    context = scope.get("fastapi", {}).get("effective_route_context")
    is_ours = hasattr(context, "app") and context.original_route is route
    if is_ours and scope["method"] in context.methods:
        await context.app(scope, receive, send)
    else:
        await type(route).handle(route, scope, receive, send)


class _AlsoHead(set[str]):
    """A route's methods. `in` also finds HEAD, but iterating does not, so OpenAPI omits it."""

    def __contains__(self, method: object) -> bool:
        return method == "HEAD" or super().__contains__(method)


def answer_head(routes: list[Any]) -> None:
    """Make each GET route answer HEAD too, unless the app has a HEAD route for that path."""
    if _ANSWERS_HEAD:
        return
    heads = [route for route in routes if "HEAD" in set(route.methods)]
    for route in routes:
        if "GET" in route.methods:
            path = route.path_format
            has_own = any(each.path_format == path or each.path_regex.match(path) for each in heads)
            route.methods = (set if has_own else _AlsoHead)(route.methods)


def routers_under(router: APIRouter) -> Iterator[APIRouter]:
    yield router
    for route in router.routes:
        if hasattr(route, "original_router"):
            yield from routers_under(route.original_router)


def routes_stamp(routers: list[APIRouter]) -> int:
    """Return a number that changes whenever a route is added to any of these routers."""
    stamp = 0
    for router in routers:
        stamp += routes_version(router) + len(router.routes)
    return stamp


def own_dependencies(route: Any, routers: list[APIRouter]) -> list[Any]:
    """Return the route's own `dependencies=[...]`, without those of its router or the app."""
    router = next(each for each in routers if any(route is other for other in each.routes))
    own = [getattr(listed, "dependency", None) for listed in route.dependencies]
    own = own[len(router.dependencies) :]
    if KEEPS_ROUTERS:
        return own
    # This FastAPI has copied the route and dropped its router, so what came from the router must be
    # inferred. A dependency that a GET route has too is taken to be inherited, since a key option
    # has no meaning on a GET.
    reads = (each for each in router.routes if "GET" in getattr(each, "methods", ()))
    inherited = [
        listed.dependency for each in reads for listed in getattr(each, "dependencies", ())
    ]
    return [call for call in own if call not in inherited]


def option(route: Any, name: str, default: Any = None) -> Any:
    """Read a route's option. This FastAPI may lack it, or wrap it in a `DefaultPlaceholder`."""
    stated = getattr(route, name, default)
    return getattr(stated, "value", stated)


# Dependency trees

# From this release, a `yield` dependency exits after the response is sent, and no longer before.
_EXITS_AFTER_RESPONSE = _RELEASE >= (0, 118)
# From this release, `Depends` takes a `scope`, which says when a `yield` dependency exits.
_HAS_SCOPES = _RELEASE >= (0, 121)
# The attributes of a node that hold its OAuth2 scopes. The last has the node's own scopes.
_OAUTH_SCOPES = (
    ("parent_oauth_scopes", "own_oauth_scopes") if _RELEASE >= (0, 123) else ("security_scopes",)
)


def get_dependant(*, path: str, call: Any, name: str | None = None, scope: Any = None) -> Dependant:
    return utils.get_dependant(path=path, call=call, name=name, **_scope_option(scope))


def scope_of(node: Dependant) -> str | None:
    """Return the node's `Depends(scope=...)`, which is not an OAuth2 scope."""
    return node.scope if _HAS_SCOPES else None


def _scope_option(scope: str | None) -> dict[str, Any]:
    return {"scope": scope} if _HAS_SCOPES else {}


def walk(
    nodes: Iterable[Dependant], skip: Callable[[Dependant], bool] | None = None
) -> Iterator[Dependant]:
    """Yield each node after its own dependencies. `skip` leaves out a node and all below it."""
    for node in nodes:
        if skip is None or not skip(node):
            yield from walk(node.dependencies, skip)
            yield node


def with_overrides(node: Dependant, overrides: Mapping[Any, Any]) -> Dependant:
    """Return a copy of the tree with `dependency_overrides` applied.

    An overridden node keeps its original `call`, because FastAPI finds the override by it.
    """
    if node.call in overrides:
        substitute = get_dependant(path=node.path or "", call=overrides[node.call])
        kept = {name: getattr(node, name) for name in ("call", "name", "use_cache", *_OAUTH_SCOPES)}
        node = replace(substitute, **kept, **_scope_option(scope_of(node)))
    children = [with_overrides(child, overrides) for child in node.dependencies]
    return replace(node, dependencies=children)


def marker(node: Dependant) -> params.Security:
    """Return a `Depends` for the node that shares its cached value, so that it still runs once."""
    scopes = dict.fromkeys(each for name in _OAUTH_SCOPES for each in getattr(node, name) or ())
    limit = getattr(node, "concurrency", None)
    return params.Security(
        node.call,
        use_cache=node.use_cache,
        scopes=list(scopes) if any(map(_reads_scopes, walk([node]))) else [],
        **_scope_option(scope_of(node)),
        **shared_limit(limit) if limit else {},
    )


def declare(
    function: Callable[..., Any], parameters: Iterable[inspect.Parameter]
) -> Callable[..., Any]:
    """Set a function's signature, from which FastAPI reads its dependencies.

    Editing the tree is not enough, as FastAPI reads signatures again when a test sets overrides.
    """
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return function


def needing(gate: Callable[..., Any], needs: Mapping[str, Any]) -> Callable[..., Any]:
    """Set a function's signature to `request` and these dependencies, by parameter name."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(name, keyword, default=need) for name, need in needs.items()]
    return declare(gate, [inspect.Parameter("request", keyword, annotation=Request), *parameters])


async def solve(request: Request, node: Dependant, overrides: Mapping[Any, Any]) -> None:
    """Run one dependency, and those below it, without the route's other dependencies."""
    async with AsyncExitStack() as stack:
        await solve_dependencies(
            request=request,
            dependant=Dependant(dependencies=[node]),
            dependency_overrides_provider=SimpleNamespace(dependency_overrides=overrides),
            async_exit_stack=stack,
            embed_body_fields=False,
        )


def header_names(node: Dependant) -> Iterator[str]:
    """Yield the lower-case names of the headers that the node declares as parameters."""
    for declared in node.header_params:
        converts = getattr(declared.field_info, "convert_underscores", True)
        for name, alias, info in _flatten(declared):
            if alias == name and getattr(info, "convert_underscores", converts):
                alias = name.replace("_", "-")
            yield alias.lower()


def parameter_names(fields: Iterable[Any]) -> Iterator[str]:
    return (alias for declared in fields for _, alias, _ in _flatten(declared))


def security_schemes(nodes: Iterable[Dependant]) -> list[Any]:
    """Return the security schemes among the nodes, unwrapped from any partial or decorator."""
    calls = (_unwrapped(node.call) for node in nodes)
    return [call for call in calls if isinstance(call, SecurityBase)]


def exits_after_response(node: Dependant) -> bool:
    """Whether the code after this dependency's `yield` runs after the response is sent."""
    if (scope := scope_of(node)) is not None:
        return scope == "request"
    return _EXITS_AFTER_RESPONSE and is_generator(node.call)


def always_exits_before_response(call: Any) -> bool:
    """Whether this is a `yield` dependency on a FastAPI that ends them all before the response."""
    return not _EXITS_AFTER_RESPONSE and is_generator(call)


def is_generator(call: Any) -> bool:
    inner = _unwrapped(call)
    functions = (call, inner, None if inspect.isclass(inner) else type(inner).__call__)
    return any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in functions)


def yielded_type(call: Any) -> Any:
    """Return the type that a dependency is annotated to return or yield, or None."""
    returned = get_typed_return_annotation(call)
    return next(iter(get_args(returned)), returned) if is_generator(call) else returned


def takes_request(node: Dependant) -> bool:
    return bool(node.request_param_name or node.http_connection_param_name)


def takes_input(node: Dependant) -> bool:
    """Whether the node takes a query, header, cookie or body parameter, or `BackgroundTasks`."""
    fields = node.query_params, node.header_params, node.cookie_params, node.body_params
    return any(fields) or bool(node.background_tasks_param_name)


def reads_request(node: Dependant) -> bool:
    return takes_request(node) or takes_input(node) or bool(node.path_params)


def _reads_scopes(node: Dependant) -> bool:
    own_scopes = getattr(node, _OAUTH_SCOPES[-1])
    return bool(own_scopes or node.security_scopes_param_name or security_schemes([node]))


def _unwrapped(call: Any) -> Any:
    while isinstance(call, partial):
        call = call.func
    return inspect.unwrap(call)


def _flatten(declared: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield the name, alias and `FieldInfo` of a parameter, or of each field of its model."""
    model = declared.field_info.annotation
    is_model = isinstance(model, type) and issubclass(model, BaseModel)
    fields = model.model_fields if is_model else {declared.name: declared.field_info}
    for name, info in fields.items():
        aliases = (info.validation_alias, info.alias, name)
        yield name, next(alias for alias in aliases if isinstance(alias, str)), info
