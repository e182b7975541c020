"""The console's home page, which shows whether anything needs an operator."""

from datetime import UTC, datetime

from fastapi import Request
from starlette.responses import Response

from surefoot.console.pages import api_of, page

_MOST_SHOWN = 5
_MOST_KEYS_COUNTED = 10_000
# Work that has been due for this many seconds is shown as late: perhaps no worker is running.
_LATE = 300


async def show(request: Request) -> Response:
    api, now = api_of(request), datetime.now(UTC)
    overview = await api.operations.overview()
    keys = await api.keys.list(unknown=True, limit=_MOST_KEYS_COUNTED)
    backlog = {name: each for name, each in sorted(overview.backlog.items()) if each.due}
    late = {name for name, each in backlog.items() if each.age > _LATE}
    late |= {s.name for s in overview.schedules if (now - s.next_time).total_seconds() > _LATE}
    return page(
        request,
        "overview",
        operations=await api.operations.list(unknown=True, limit=_MOST_SHOWN, details=False),
        operation_count=sum(each.unknown for each in overview.backlog.values()),
        keys=keys[:_MOST_SHOWN],
        key_count=len(keys),
        backlog=backlog,
        has_more_due=overview.has_more_due,
        late=sorted(late),
        hours=overview.hours,
        busiest=max(hour.succeeded + hour.failed for hour in overview.hours),
        schedules=overview.schedules,
    )
