"""What a route declares. A test's `dependency_overrides` change none of it."""

from collections.abc import Iterator
from types import UnionType
from typing import Any, Union, get_args, get_origin

from surefoot.fastapi import compat
from surefoot.fastapi.compat import Dependant
from surefoot.fastapi.parameters import ApiVersion
from surefoot.fastapi.routes import ApiPlan


def is_authenticated(plan: ApiPlan) -> bool:
    return bool(plan.declared_wiring.authenticators)


def is_exactly_once(plan: ApiPlan) -> bool:
    return len(plan.declared_wiring.sessions) == 1 and not plan.policy.outside_effects


def reads_api_version(plan: ApiPlan) -> bool:
    read = get_args(ApiVersion)[1].dependency
    return any(node.call is read for node in plan.declared_wiring.outside_authentication)


def paging_parameters(plan: ApiPlan) -> set[str]:
    """What the route reads through a `Collection`, such as `page` or `cursor`."""
    return {
        parameter.name
        for node in plan.declared_wiring.outside_authentication
        if getattr(node.call, "__module__", "") == "surefoot.fastapi.paging"
        for parameter in node.query_params
    }


def models(plan: ApiPlan) -> tuple[Any, ...]:
    """The response model, or the members of that union."""
    model = plan.route.response_model
    return get_args(model) if get_origin(model) in (Union, UnionType) else (model,)


def security_schemes(node: Dependant) -> Iterator[Any]:
    yield from compat.security_schemes([node])
    for child in node.dependencies:
        yield from security_schemes(child)


def is_kind(candidate: Any, kind: type) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, kind)
