"""Every comparison: who takes part, and what each is measured on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import clients, depth, fairness, scripts, steps, workloads
from benchmarks.contenders import (
    ABSURD,
    BARE,
    BARE_SQLITE,
    CHECKOUT_BARE,
    CHECKOUT_BARE_SQLITE,
    DBOS,
    LEDGER,
    LEDGER_SQLITE,
    PEERS_POSTGRES,
    PEERS_REDIS,
    PEERS_SQLITE,
    PEERS_SQLITE_SLOWAPI,
    STEPS,
    STEPS_SQLITE,
    SUREFOOT,
    SUREFOOT_COMMITS,
    SUREFOOT_OWN_SESSIONS,
    SUREFOOT_POSTGRES_ONLY,
    SUREFOOT_SQLITE,
    SUREFOOT_SQLITE_COMMITS,
    SUREFOOT_SQLITE_ONLY,
    SUREFOOT_USUAL,
    Contender,
)
from benchmarks.deployment import Deployment
from benchmarks.load import BodyLoad, FullTableLoad, Load, Soak
from benchmarks.options import Figures, Options
from benchmarks.policies import PolicyLoad
from benchmarks.workloads import (
    CHECKOUT,
    GET,
    LEASED_WRITE,
    PAGE,
    REFUSED,
    REPLAY,
    SLOW_WRITE,
    SYNC_WRITE,
    USUAL_WRITE,
    WRITE,
)

Measure = Callable[[Deployment, Options], Figures]


@dataclass(frozen=True)
class Scenario:
    """Each subject is compared with each baseline.

    Both are measured in the same way, unless `measure_baselines` is given.
    """

    title: str
    measure: Measure
    baselines: Sequence[Contender] = (BARE,)
    subjects: Sequence[Contender] = (SUREFOOT,)
    measure_baselines: Measure | None = None
    single_round: bool = False

    def entries(self) -> list[tuple[Contender, Measure]]:
        return [
            *((contender, self.measure_baselines or self.measure) for contender in self.baselines),
            *((contender, self.measure) for contender in self.subjects),
        ]


BOTH_PEERS = (PEERS_POSTGRES, PEERS_REDIS)
EITHER_COMMITS = (SUREFOOT_COMMITS, SUREFOOT)
BODY_SIZES = {"200b": 200, "100kib": 100 * 2**10, "9mib": 9 * 2**20}
POLICIES = ("cost", "quota", "concurrency")
STORES = {"redis": SUREFOOT, "postgres": SUREFOOT_POSTGRES_ONLY, "sqlite": SUREFOOT_SQLITE_ONLY}

SCENARIOS = {
    "write": Scenario("Keyed write, PostgreSQL", Load(WRITE), (BARE, *BOTH_PEERS), EITHER_COMMITS),
    "sync": Scenario(
        "Keyed write, `def` handler", Load(SYNC_WRITE), (BARE, *BOTH_PEERS), EITHER_COMMITS
    ),
    "single": Scenario(
        "Keyed write, one at a time",
        Load(replace(WRITE, connections=1)),
        (BARE, *BOTH_PEERS),
        EITHER_COMMITS,
    ),
    "usual": Scenario(
        "Keyed write: `def` handler, JWT and the user's row, protection only, default counters",
        Load(USUAL_WRITE),
        (BARE, PEERS_POSTGRES),
        (SUREFOOT_USUAL,),
    ),
    "replay": Scenario("Replay", Load(REPLAY), BOTH_PEERS),
    "get": Scenario(
        "Authenticated GET",
        Load(GET),
        (BARE, PEERS_REDIS),
        (SUREFOOT, SUREFOOT_SQLITE_ONLY, SUREFOOT_POSTGRES_ONLY),
    ),
    "write-sqlite": Scenario(
        "Keyed write, SQLite",
        Load(WRITE),
        (BARE_SQLITE, PEERS_SQLITE, PEERS_SQLITE_SLOWAPI),
        (SUREFOOT_SQLITE_COMMITS, SUREFOOT_SQLITE, SUREFOOT_SQLITE_ONLY),
    ),
    "page": Scenario("100-item page", Load(PAGE), (BARE, PEERS_POSTGRES)),
    **{
        f"depth-{label}": Scenario(
            f"Last cursor page against the first, and batches, at {rows:,} rows",
            partial(depth.measure, rows),
            baselines=(),
            subjects=(LEDGER, LEDGER_SQLITE),
            single_round=True,
        )
        for label, rows in {"10k": 10_000, "1m": 1_000_000}.items()
    },
    "steps": Scenario(
        "A write, an outside call and a write, PostgreSQL",
        steps.CheckoutLoad(CHECKOUT),
        (CHECKOUT_BARE, DBOS, DBOS.with_def(), ABSURD),
        (STEPS,),
    ),
    "steps-sync": Scenario(
        "A write, an outside call and a write, `def` handler and steps",
        steps.CheckoutLoad(CHECKOUT),
        (CHECKOUT_BARE.with_def(), DBOS.with_def()),
        (STEPS.with_def(),),
    ),
    "steps-sqlite": Scenario(
        "A write, an outside call and a write, SQLite",
        steps.CheckoutLoad(CHECKOUT),
        (CHECKOUT_BARE_SQLITE, CHECKOUT_BARE_SQLITE.with_def()),
        (STEPS_SQLITE, STEPS_SQLITE.with_def()),
    ),
    "steps-length": Scenario(
        "An operation of 1,000 steps against one of 100",
        steps.measure_length,
        baselines=(),
        subjects=(STEPS, STEPS_SQLITE),
    ),
    "events": Scenario(
        "From an event to the waiting operation's next step", steps.measure_event, (DBOS,), (STEPS,)
    ),
    "map": Scenario("A map of 1,000 children", steps.measure_map, (DBOS,), (STEPS,)),
    "map-length": Scenario(
        "A map of 10,000 children against one of 1,000",
        partial(steps.measure_map, sizes=(1000, 10_000)),
        baselines=(),
        subjects=(STEPS, STEPS_SQLITE),
    ),
    **{
        f"sleepers-{label}": Scenario(
            "Operations beside 100,000 that wait for an event",
            steps.LoadAmongSleepers(CHECKOUT, 100_000),
            (contender.variant("none"),),
            (contender,),
            measure_baselines=steps.LoadAmongSleepers(CHECKOUT, 0),
        )
        for label, contender in {"postgres": STEPS, "sqlite": STEPS_SQLITE}.items()
    },
    "flood": Scenario(
        "Ten callers beside one who sends 200 slow writes at once",
        fairness.measure_flood,
        baselines=(),
        subjects=(PEERS_POSTGRES, SUREFOOT),
        single_round=True,
    ),
    **{
        name: Scenario(
            f"One busy caller against 100, on {title}",
            Load(replace(workload, is_one_caller=True)),
            (SUREFOOT.variant("many"),),
            measure_baselines=Load(workload),
        )
        for name, title, workload in (
            ("lone-caller", "keyed writes", WRITE),
            ("lone-caller-slow", "writes that hold a connection for 100 ms", SLOW_WRITE),
        )
    },
    "overload": Scenario(
        "Ten times the load that it can serve", fairness.measure_overload, baselines=()
    ),
    **{
        f"limits-{store}": Scenario(
            "GET with a cost, a monthly quota or a concurrency cap",
            PolicyLoad(GET),
            (contender,),
            [contender.variant(kind, BENCH_POLICY=kind) for kind in POLICIES],
            measure_baselines=Load(GET),
        )
        for store, contender in STORES.items()
    },
    **{
        f"client-{style}": Scenario(
            f"Keyed write through `{transport}`, beside plain httpx",
            partial(clients.measure, style),
            (SUREFOOT.variant("httpx", BENCH_CLIENT="plain"),),
            (SUREFOOT.variant("transport", BENCH_CLIENT="retrying"),),
        )
        for style, transport in {"sync": "RetryTransport", "async": "AsyncRetryTransport"}.items()
    },
    "counters": Scenario(
        "Keyed write, counters in the database",
        Load(WRITE),
        subjects=(SUREFOOT, SUREFOOT_POSTGRES_ONLY),
    ),
    "lease": Scenario(
        "Keyed write under a lease", Load(LEASED_WRITE), subjects=(SUREFOOT_OWN_SESSIONS, SUREFOOT)
    ),
    **{
        f"executor-{style}": Scenario(
            title, partial(scripts.consume, style), subjects=EITHER_COMMITS
        )
        for style, title in (
            ("async", "`run_once`, 16 tasks"),
            ("sync", "`run_once_sync`, one thread"),
        )
    },
    "refusal": Scenario(
        "429, beside a GET that is admitted",
        Load(REFUSED),
        (BARE, SUREFOOT.variant("admitted")),
        (SUREFOOT, SUREFOOT_SQLITE_ONLY, SUREFOOT_POSTGRES_ONLY),
        measure_baselines=Load(GET),
    ),
    **{
        f"body-{kind}-{label}": Scenario(
            f"Keyed write of {size:,} bytes ({kind}), one at a time",
            BodyLoad(workloads.write_with_body(kind, size)),
        )
        for kind in workloads.BODY_KINDS
        for label, size in BODY_SIZES.items()
    },
    "body-stream-90mib": Scenario(
        "Keyed upload of 90 MiB that the handler streams",
        BodyLoad(workloads.write_with_body("stream", 90 * 2**20)),
    ),
    "connections-get": Scenario("GET, 512 connections", Load(replace(GET, connections=512))),
    "connections-write": Scenario(
        "Keyed write, 512 connections", Load(replace(WRITE, connections=512))
    ),
    "routes": Scenario(
        "GET, behind 500 other routes",
        Load(GET),
        (BARE.variant("500", BENCH_EXTRA_ROUTES="500"),),
        (SUREFOOT.variant("500", BENCH_EXTRA_ROUTES="500"),),
    ),
    "stored-keys": Scenario(
        "Keyed write on a full table, with the reaper running",
        FullTableLoad(WRITE),
        (BARE, SUREFOOT.variant("empty")),
        (SUREFOOT.variant("full", APP_IDEMPOTENCY_TTL="2s"),),
        measure_baselines=Load(WRITE),
    ),
    "memory": Scenario(
        "Memory along many keyed writes", Soak(WRITE), baselines=(), single_round=True
    ),
    "start-up": Scenario("Start-up", scripts.start_up),
}
