"""Telling clients that a route is going away: RFC 9745 and RFC 8594."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from email.utils import format_datetime
from functools import cached_property
from urllib.parse import quote

from surefoot.core.errors import ConfigurationError

Moment = str | date


@dataclass(frozen=True, init=False)
class Deprecation:
    """The notice that a route is going away, for `policy(deprecated=...)`.

    The route's responses then carry `Deprecation` (RFC 9745) and `Sunset` (RFC 8594) headers.

    Args:
        since: When the route was deprecated: a date, a datetime or ISO 8601 text. A date means
            midnight in UTC.
        sunset: When the route is expected to stop answering, written in the same way.
        link: The URL of a page that tells clients what to do.

    Raises:
        ConfigurationError: If a date cannot be read, or `sunset` is before `since`.
    """

    since: datetime
    sunset: datetime | None
    link: str | None

    def __init__(
        self, since: Moment, *, sunset: Moment | None = None, link: str | None = None
    ) -> None:
        vars(self).update(since=_instant(since), sunset=sunset and _instant(sunset), link=link)
        if self.sunset is not None and self.sunset < self.since:
            raise ConfigurationError(f"The sunset, {sunset}, is before the deprecation, {since}.")

    def add_to(self, headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        """Return a response's headers with this notice in place of any that they had.

        Args:
            headers: The headers, as ASGI's pairs of bytes.
        """
        others = (header for header in headers if header[0] not in (b"deprecation", b"sunset"))
        return [*others, *self._headers]

    @cached_property
    def _headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"deprecation", b"@%d" % self.since.timestamp())]
        if self.sunset is not None:
            headers.append((b"sunset", format_datetime(self.sunset, usegmt=True).encode()))
        if self.link is not None:
            target = quote(self.link.strip(), safe="%/:?#[]@!$&'()*+,;=")
            headers.append((b"link", f'<{target}>; rel="deprecation"'.encode()))
        return headers


def _instant(moment: Moment) -> datetime:
    try:
        parsed = datetime.fromisoformat(str(moment).strip())
    except ValueError:
        raise ConfigurationError(f"{moment!r} is not a date; write it as 2027-06-30.") from None
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


# The notice for a route that has FastAPI's `deprecated=True`, which gives no date.
SINCE_ALWAYS = Deprecation("1970-01-01")
