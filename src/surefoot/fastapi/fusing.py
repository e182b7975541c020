"""Making one dependency of a chain of them.

FastAPI spends more on each node of a dependency tree than a gate or a bearer scheme does itself.
The usual chain, `scheme -> current_user -> gate`, can be a single node that makes three calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from surefoot.fastapi import compat
from surefoot.fastapi.compat import Dependant

# No parameter can have this name.
_REQUEST = "the request"
# A function, and the names under which it takes the value before it and the request.
_Link = tuple[Any, Any, str | None]


def fuse(last: Dependant, others: Sequence[Dependant]) -> Dependant:
    """What the route's `others` depend on too is left apart, so that it still runs once."""
    first, shared = last, [node.call for node in compat.walk(others)]
    links: list[_Link] = []
    while compat.needs_only_dependencies(first) and len(first.dependencies) == 1:
        [needed] = first.dependencies
        if needed.call in shared or not compat.is_simply_awaited(needed):
            break
        # OpenAPI would lose sight of it.
        if compat.is_security_scheme(first):
            break
        links.insert(0, (first.call, needed.name, first.request_param_name))
        first = needed
    if not links:
        return last
    chain: Any = _chain(first.call, first.request_param_name, links)
    # FastAPI still solves the first one's parameters, and still sees it if it is a scheme.
    for scheme in compat.security_schemes([first]):
        chain.__wrapped__ = scheme
    return replace(
        first,
        call=chain,
        name=last.name,
        scope=last.scope,
        request_param_name=first.request_param_name or _REQUEST,
    )


def _chain(first: Any, request_name: str | None, links: list[_Link]) -> Callable[..., Any]:
    async def chain(**solved: Any) -> Any:
        request = solved[request_name] if request_name else solved.pop(_REQUEST)
        value = await first(**solved)
        for call, takes_value_as, takes_request_as in links:
            arguments = {takes_value_as: value}
            if takes_request_as:
                arguments[takes_request_as] = request
            value = await call(**arguments)
        return value

    return chain
