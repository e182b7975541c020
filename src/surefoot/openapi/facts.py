"""Facts about a route that the OpenAPI document and `surefoot check` both need.

They come from the route's declaration, so a test's `dependency_overrides` do not change them.
"""

from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from surefoot.rest.patching import Patch
from surefoot.web import compat
from surefoot.web.dependencies import read_api_version
from surefoot.web.routes import RouteInfo


def reads_api_version(info: RouteInfo) -> bool:
    return bool(info.source.surefoot.declared_wiring.uses(read_api_version))


def may_be_anonymous(info: RouteInfo) -> bool:
    """Whether all of the route's authenticators are annotated as possibly returning None."""
    return all(
        NoneType in _union_members(compat.yielded_type(node.call))
        for node in info.source.surefoot.declared_wiring.authenticators
    )


def paging_parameters(info: RouteInfo) -> set[str]:
    """Return the query parameters that the route reads through a `Collection`, such as `page`."""
    return {
        parameter.name
        for node in info.source.surefoot.declared_wiring.outside_authentication
        if getattr(node.call, "__module__", "") == "surefoot.web.paging"
        for parameter in node.query_params
    }


def response_models(info: RouteInfo) -> tuple[Any, ...]:
    """Return the route's response model, or each of its members if it is a union."""
    return _union_members(info.source.response_model)


def takes_patch_model(info: RouteInfo) -> bool:
    body = info.source.body_field
    return body is not None and all(
        member is NoneType or is_subclass(member, Patch)
        for member in _union_members(body.field_info.annotation)
    )


def is_subclass(candidate: Any, kind: type) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, kind)


def _union_members(model: Any) -> tuple[Any, ...]:
    return get_args(model) if get_origin(model) in (Union, UnionType) else (model,)
