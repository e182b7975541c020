"""How many operations ended in each hour of the last day."""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.operations.table import RETENTION_MS

_HOUR_MS = 3600 * 1000
# An operation's end is stamped before it commits, so the last minute's counts may still grow.
_UNSETTLED_MS = 60 * 1000

_STATUSES = ("SUCCEEDED", "FAILED", "CANCELLED")
_NOW = Sql("SELECT {now}")
# An operation's expiry tells when it ended, so each period is one range of that index.
_ENDED = Sql(f"""
    SELECT {", ".join(f"count(*) FILTER (WHERE status = '{each}')" for each in _STATUSES)}
    FROM {{own}}operations WHERE expires_at >= :start AND expires_at < :end
""")


class Hour(NamedTuple):
    """How many operations ended in the hour from `start`."""

    start: datetime
    succeeded: int
    failed: int
    cancelled: int


class HourlyCounts:
    """A cache of the hourly counts, so that each read counts only what has ended since the last."""

    def __init__(self) -> None:
        # By each hour's start: the time up to which its counts are final, and those counts.
        self._settled: dict[int, tuple[int, Counter[str]]] = {}

    def read(self, connection: DriverConnection) -> list[Hour]:
        """Return the last 24 hours, oldest first."""
        now, hours, settled = connection.run(_NOW)[0][0], [], {}
        current = now // _HOUR_MS * _HOUR_MS
        for start in range(current - 23 * _HOUR_MS, current + 1, _HOUR_MS):
            since, counts = self._settled.get(start, (start, Counter()))
            until = min(max(now - _UNSETTLED_MS, since), start + _HOUR_MS)
            settled[start] = until, counts + _count(connection, since, until)
            counts = settled[start][1] + _count(connection, until, start + _HOUR_MS)
            ended = (counts[status] for status in _STATUSES)
            hours.append(Hour(datetime.fromtimestamp(start / 1000, UTC), *ended))
        # Replaced whole, because another thread may be reading at the same time.
        self._settled = settled
        return hours


def _count(connection: DriverConnection, start: int, end: int) -> Counter[str]:
    if start == end:
        return Counter()
    rows = connection.run(_ENDED, start=start + RETENTION_MS, end=end + RETENTION_MS)
    return Counter(dict(zip(_STATUSES, rows[0], strict=True)))
