"""The limit on how many bytes of large responses one caller may have stored in a day."""

from surefoot.core.logs import logger
from surefoot.ratelimit.accounts import lifetime
from surefoot.ratelimit.limiter import Limiter

_DAY = 86400


async def has_room_to_store(limiter: Limiter, limit: int, caller: str, size: int) -> bool:
    """Count a response of `size` bytes, and say whether its caller was still below the limit.

    While the counter store is down, this returns True: losing a response is worse than storing too
    many.
    """
    counter = f"{{{caller}}}:stored-on-{int(limiter.clock.now() // _DAY)}"
    if (counts := await limiter.meter.add([(counter, size, lifetime(_DAY))])) is None:
        return True
    before = counts[0] - size
    if before < limit <= counts[0]:
        logger.warning(
            "Caller %s has reached APP_IDEMPOTENCY_STORAGE_LIMIT. Until midnight UTC, its "
            "responses above 8 KiB are sent but not stored, so they cannot be replayed.",
            caller.strip(":"),
        )
    return before < limit
