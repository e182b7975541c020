"""Parsing durations and sizes, such as `30s` and `10MiB`, and the `Retry-After` header."""

import re
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

Duration = str | timedelta

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
_QUANTITY = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)\s*([a-z]*)")
_STRAY = re.compile(r"\s#|[\x00-\x1f]")


def bare(value: object) -> str:
    """Strip what an env file may leave around a value: spaces, quotes and a byte-order mark."""
    return str(value).strip("\ufeff \t\r\n\"'")


def has_stray_text(value: str) -> bool:
    """Whether a value holds a `# comment` or a line break, which some env-file readers keep."""
    return _STRAY.search(value) is not None


def parse_duration(value: Duration) -> float:
    """Return the seconds in a duration such as `200ms` or `24h`."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value.total_seconds()
    match = _QUANTITY.fullmatch(bare(value).lower())
    if match is None or match[2] not in _SECONDS:
        raise ValueError("write a duration such as 200ms, 30s, 90m, 24h or 3d")
    if match[2] == "ms":
        _refuse_fraction(match[1], "milliseconds")
    return float(match[1]) * _SECONDS[match[2]]


def parse_delay(value: Duration) -> float:
    """Like `parse_duration`, but a negative timedelta, whose moment has passed, counts as 0."""
    return parse_duration(max(value, timedelta(0)) if isinstance(value, timedelta) else value)


def parse_retry_after(value: str, sent_at: str = "") -> float:
    """Return the seconds that a `Retry-After` header asks to wait, or 0 if it is unreadable.

    `sent_at` is the same response's `Date` header.
    """
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value.strip()):
        return float(value)
    if (until := _parse_http_date(value)) is None:
        return 0
    # Measure from the server's own time, because its clock may differ from ours.
    now = _parse_http_date(sent_at) or datetime.now(UTC)
    return max(0, (until - now).total_seconds())


def _parse_http_date(value: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def format_duration(seconds: float) -> str:
    for unit in "hms":
        if seconds and seconds % _SECONDS[unit] == 0:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{round(seconds * 1000)}ms"


def parse_size(value: str | int) -> int:
    """Return the bytes in a size such as `512KiB`."""
    match = _QUANTITY.fullmatch(bare(value).lower())
    if match is None or match[2] not in _BYTES:
        raise ValueError("write a size such as 512KiB or 10MiB")
    if _BYTES[match[2]] == 1:
        _refuse_fraction(match[1], "bytes")
    # Other tools take 0 to mean "no limit", but here it would refuse every request body.
    if (size := int(float(match[1]) * _BYTES[match[2]])) < 1:
        raise ValueError("it must be at least 1 byte")
    return size


def _refuse_fraction(number: str, unit: str) -> None:
    # In "1.500ms" the dot is probably a thousands separator, so reading it as 1.5 would be wrong.
    if "." in number:
        raise ValueError(f"write a whole number of {unit}, without a dot")
