"""Making the limiter that a service's settings describe."""

from surefoot.core.clock import Clock
from surefoot.core.settings import Settings
from surefoot.core.telemetry import Telemetry
from surefoot.db.leases import Leases
from surefoot.db.pools import Pools
from surefoot.ratelimit.counters import make_counters
from surefoot.ratelimit.limiter import Limiter
from surefoot.ratelimit.meter import Meter


def make_limiter(
    settings: Settings, pools: Pools, leases: Leases, clock: Clock, telemetry: Telemetry
) -> Limiter:
    return Limiter(
        Meter(make_counters(settings.rate_limit_store, pools.side, clock), telemetry),
        settings.rate_limit_algorithm,
        clock,
        telemetry,
        refuse_in_outage=settings.rate_limit_on_outage == "refuse",
    )
