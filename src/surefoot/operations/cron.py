"""A cron line in a time zone. Times are seconds since the epoch."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from surefoot.core.errors import ConfigurationError


class Cron:
    def __init__(self, name: str, line: str, timezone: str) -> None:
        """`name` is the operation's, for the message if the line or the zone is wrong."""
        try:
            # UTC needs no time zone database, which a slim image may lack.
            self.zone: tzinfo = UTC if timezone == "UTC" else ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise ConfigurationError(
                f"The timezone of {name} is {timezone!r}, which this system does not know. Write "
                "a name such as Europe/Berlin, and install tzdata if the system has no zones."
            ) from None
        self.line = " ".join(str(line).split())
        try:
            if len(self.line.split()) != 5:
                raise CronSimError("it needs five fields")
            self.after(datetime.now(UTC).timestamp())
        except (CronSimError, StopIteration) as error:
            reason = str(error).lower() or "it has no time"
            raise ConfigurationError(
                f"The schedule of {name} is {line!r}; {reason}. "
                'Write a cron line such as "0 3 * * *".'
            ) from None

    def after(self, moment: float) -> float:
        """Return the line's first time after `moment`."""
        times = CronSim(self.line, datetime.fromtimestamp(moment, self.zone))
        # In the hour that a change of the clocks repeats, the next time by the clock may be past.
        while (time := next(times).timestamp()) <= moment:
            pass
        return time

    def latest(self, first: float, now: float) -> float:
        """Return the last of the line's times from `first`, which is one of them, up to `now`."""
        # Search by halves, because a long outage may have missed a great many times.
        low, high = first, now
        while high - low > 30:
            if (time := self.after(middle := (low + high) / 2)) <= now:
                low = time
            else:
                high = middle
        return low
