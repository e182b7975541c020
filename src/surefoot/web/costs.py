"""`RequestCost`, with which a handler reports a cost that it learns only as it works."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated

from fastapi import Depends, Request

from surefoot.core.limits import MOST_COST
from surefoot.web.exchange import exchange_of


class CostOfRequest:
    """What a request spends of its rate limits, as a `RequestCost` parameter gets it."""

    def __init__(self, report: Callable[[int], None]) -> None:
        self._report = report

    def settle(self, cost: float | Decimal) -> None:
        """Report the request's total cost so far. The last call counts.

        Before the response ends, the difference from the up-front cost is given back, or is spent
        even past the limit. It does no I/O, so a handler, a stream or a thread may call it.

        Args:
            cost: The total cost, 0 or more. A fraction is rounded up.
        """
        is_number = isinstance(cost, int | float | Decimal) and not isinstance(cost, bool)
        if not (is_number and math.isfinite(cost) and cost >= 0):
            raise ValueError(f"settle() takes a number, 0 or more, and was given {cost!r}.")
        self._report(min(math.ceil(cost), MOST_COST))


async def read_cost(request: Request) -> CostOfRequest:
    return CostOfRequest(exchange_of(request.scope).limiter.report_cost)


RequestCost = Annotated[CostOfRequest, Depends(read_cost)]
"""Annotate a handler's parameter with this, and call its `settle(cost)` with the true cost.

It is for a rate-limit cost that the handler learns only as it works, such as a model's tokens.
"""
