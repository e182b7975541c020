"""Making one dependency of a chain of them.

FastAPI spends more on each node of a dependency tree than a gate or a bearer scheme does itself.
The usual chain, `scheme -> current_user -> gate`, can be a single node that makes three calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from surefoot.web import internals
from surefoot.web.internals import Dependant


def fuse(outer: Dependant, shared: Sequence[Any]) -> Dependant:
    """`shared` are the calls that others depend on too. They stay, so that they still run once."""
    while internals.needs_only_dependencies(outer) and len(outer.dependencies) == 1:
        [inner] = outer.dependencies
        if inner.call in shared or not internals.is_simply_awaited(inner):
            break
        outer = _merge(inner, outer)
    return outer


def _merge(inner: Dependant, outer: Dependant) -> Dependant:
    """FastAPI still solves the inner one's parameters, and still sees it if it is a scheme."""
    assert inner.call and inner.name and outer.call
    first: Callable[..., Any] = inner.call
    second: Callable[..., Any] = outer.call
    name, inner_request, outer_request = (
        inner.name,
        inner.request_param_name,
        outer.request_param_name,
    )
    request_name = inner_request or "surefoot request"

    async def both(**solved: Any) -> Any:
        request = solved[request_name] if inner_request else solved.pop(request_name)
        passed = {outer_request: request} if outer_request else {}
        passed[name] = await first(**solved)
        return await second(**passed)

    both.__wrapped__ = first  # type: ignore[attr-defined]
    return replace(
        inner, call=both, name=outer.name, scope=outer.scope, request_param_name=request_name
    )
