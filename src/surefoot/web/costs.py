"""`RequestCost`, with which a handler reports a cost that it learns only as it works."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated

from fastapi import Depends, Request

from surefoot.core.limits import MOST_COST
from surefoot.web.exchange import exchange_of


class CostOfRequest:
    """What this request spends of its rate limits."""

    def __init__(self, report: Callable[[int], None]) -> None:
        self._report = report

    def settle(self, cost: float | Decimal) -> None:
        """Say what the request has cost in all. A fraction is rounded up, and the last call counts.

        The difference from the up-front cost is spent, even past the limit, or given back, before
        the response ends. It does no I/O, so call it anywhere: in a handler, a stream or a thread.
        """
        is_number = isinstance(cost, int | float | Decimal) and not isinstance(cost, bool)
        if not (is_number and math.isfinite(cost) and cost >= 0):
            raise ValueError(f"settle() takes a number, 0 or more, and was given {cost!r}.")
        self._report(min(math.ceil(cost), MOST_COST))


async def read_cost(request: Request) -> CostOfRequest:
    return CostOfRequest(exchange_of(request.scope).limiter.report_cost)


# For a handler's parameter: `cost: RequestCost`.
RequestCost = Annotated[CostOfRequest, Depends(read_cost)]
