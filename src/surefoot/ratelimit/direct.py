"""The limiter for plain Python."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from surefoot.core.caller import Caller
from surefoot.core.limits import Written, parse_limits
from surefoot.ratelimit.limiter import caller_subject, make_quotas

if TYPE_CHECKING:
    from surefoot.runtime import Runtime


@dataclass(frozen=True)
class RateLimitStatus:
    """True where the hit was admitted. `remaining` is None where nothing was counted."""

    allowed: bool
    remaining: int | None = None
    retry_after: float = 0

    def __bool__(self) -> bool:
        return self.allowed


async def hit(
    runtime: "Runtime", principal: Caller | str, name: str, limits: Written
) -> RateLimitStatus:
    caller = principal if isinstance(principal, Caller) else Caller(principal)
    # The name may come from a user, so it reaches the store only as a digest.
    quotas = make_quotas("direct", parse_limits(limits), runtime.keyring.pseudonym("span", name))
    allowance = None
    if quotas and runtime.settings.rate_limit_enabled:
        account = runtime.limiter.account(caller_subject(runtime.keyring, caller), quotas)
        allowance = await runtime.limiter.admit(account, repr(name))
    if allowance is None:
        return RateLimitStatus(True)
    wait = 0 if allowance.allowed else max(allowance.reset - runtime.clock.now(), 0)
    return RateLimitStatus(allowance.allowed, allowance.remaining, wait)
