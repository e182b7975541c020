"""The `Retry-After` header."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime


def parse_retry_after(value: str, sent_at: str = "") -> float:
    """The seconds that it asks for, or 0 if it is unreadable. `sent_at` is the `Date` header."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value.strip()):
        return float(value)
    if (until := _date(value)) is None:
        return 0
    # By the server's clock, which may differ from ours.
    now = _date(sent_at) or datetime.now(UTC)
    return max(0, (until - now).total_seconds())


def _date(value: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
