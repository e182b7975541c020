"""Making the limiter that a service's settings describe."""

from surefoot.core.clock import Clock
from surefoot.core.counters import ShardedStore
from surefoot.core.settings import Settings
from surefoot.core.telemetry import Telemetry
from surefoot.db.pools import Pools
from surefoot.ratelimit.algorithms import make_algorithm
from surefoot.ratelimit.limiter import Limiter
from surefoot.ratelimit.meter import Meter, ShardedMeter
from surefoot.ratelimit.redis_counters import make_redis_counters
from surefoot.ratelimit.slots import Slots


def make_limiter(settings: Settings, pools: Pools, clock: Clock, telemetry: Telemetry) -> Limiter:
    url = settings.rate_limit_store
    store = make_redis_counters(url) if url else pools.make_counters()
    meter_class = ShardedMeter if isinstance(store, ShardedStore) else Meter
    meter = meter_class(store, telemetry, settings.rate_limit_timeout)
    return Limiter(
        meter,
        Slots(meter, clock, int(settings.idempotency_lease * 1000)),
        make_algorithm(settings.rate_limit_algorithm),
        clock,
        telemetry,
        refuse_in_outage=settings.rate_limit_on_outage == "refuse",
    )
