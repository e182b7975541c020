"""What a route declares. A test's `dependency_overrides` change none of it."""

from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from surefoot.rest.patching import Patch
from surefoot.web import compat
from surefoot.web.dependencies import read_api_version
from surefoot.web.routes import RouteInfo


def reads_api_version(info: RouteInfo) -> bool:
    return bool(info.source.surefoot.declared_wiring.uses(read_api_version))


def may_be_anonymous(info: RouteInfo) -> bool:
    """Whether each of the route's ways to authenticate declares that it may return None."""
    return all(
        NoneType in _members(compat.yielded_type(node.call))
        for node in info.source.surefoot.declared_wiring.authenticators
    )


def paging_parameters(info: RouteInfo) -> set[str]:
    """What the route reads through a `Collection`, such as `page` or `cursor`."""
    return {
        parameter.name
        for node in info.source.surefoot.declared_wiring.outside_authentication
        if getattr(node.call, "__module__", "") == "surefoot.web.paging"
        for parameter in node.query_params
    }


def models(info: RouteInfo) -> tuple[Any, ...]:
    """The response model, or the members of that union."""
    return _members(info.source.response_model)


def takes_patch_model(info: RouteInfo) -> bool:
    body = info.source.body_field
    return body is not None and all(
        member is NoneType or is_kind(member, Patch)
        for member in _members(body.field_info.annotation)
    )


def is_kind(candidate: Any, kind: type) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, kind)


def _members(model: Any) -> tuple[Any, ...]:
    return get_args(model) if get_origin(model) in (Union, UnionType) else (model,)
