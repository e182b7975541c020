"""Who is measured, and how each is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Contender:
    name: str
    app: Literal[
        "bare",
        "peers",
        "protected",
        "ledger",
        "features",
        "plain_features",
        "checkout",
        "checkout_absurd",
        "checkout_dbos",
        "checkout_steps",
    ]
    database: Literal["postgresql", "sqlite"] = "postgresql"
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def replays(self) -> bool:
        return self.app != "bare"

    @property
    def sends_limit_headers(self) -> bool:
        return self.app not in ("bare", "checkout", "checkout_absurd", "checkout_dbos")

    def variant(self, suffix: str, **env: str) -> "Contender":
        return replace(self, name=f"{self.name}-{suffix}", env={**self.env, **env})

    def with_def(self) -> "Contender":
        """The checkout's handler and steps as `def` functions."""
        return self.variant("def", BENCH_STYLE="def")


BARE = Contender("bare", "bare")
BARE_SQLITE = Contender("bare-sqlite", "bare", "sqlite")

# The peers count requests in Redis, with throttled-py. The name says where their keys are stored.
PEERS_POSTGRES = Contender("peers-postgres", "peers", env={"BENCH_KEY_STORE": "postgresql"})
PEERS_REDIS = Contender("peers-redis", "peers", env={"BENCH_KEY_STORE": "redis"})
PEERS_SQLITE = Contender("peers-sqlite", "peers", "sqlite", {"BENCH_KEY_STORE": "sqlite"})
PEERS_SQLITE_SLOWAPI = PEERS_SQLITE.variant("slowapi", BENCH_LIMITER="slowapi")

# Surefoot's keys are always in the database; "only" says that its counters are there too.
SUREFOOT = Contender("surefoot", "protected", env={"BENCH_COUNTER_STORE": "redis"})
# Where the name has "commits", the handler only flushes, and Surefoot commits.
SUREFOOT_COMMITS = SUREFOOT.variant("commits", BENCH_COMMIT="surefoot")
# As an app first adopts it: the handlers keep their own sessions.
SUREFOOT_OWN_SESSIONS = SUREFOOT.variant("own-sessions", BENCH_SESSIONS="own")
SUREFOOT_USUAL = Contender("surefoot-protection-only", "protected", env={"BENCH_USUAL": "1"})
SUREFOOT_POSTGRES_ONLY = Contender("surefoot-postgres-only", "protected")
SUREFOOT_SQLITE = Contender("surefoot-sqlite", "protected", "sqlite", SUREFOOT.env)
SUREFOOT_SQLITE_COMMITS = SUREFOOT_SQLITE.variant("commits", BENCH_COMMIT="surefoot")
SUREFOOT_SQLITE_ONLY = Contender("surefoot-sqlite-only", "protected", "sqlite")

CHECKOUT_BARE = Contender("bare", "checkout")
CHECKOUT_BARE_SQLITE = Contender("bare-sqlite", "checkout", "sqlite")
DBOS = Contender("dbos", "checkout_dbos")
ABSURD = Contender("absurd", "checkout_absurd")
STEPS = Contender("surefoot", "checkout_steps", env=SUREFOOT.env)
STEPS_SQLITE = Contender("surefoot-sqlite", "checkout_steps", "sqlite", SUREFOOT.env)

LEDGER = Contender("surefoot-postgres", "ledger", env=SUREFOOT.env)
LEDGER_SQLITE = Contender("surefoot-sqlite", "ledger", "sqlite", SUREFOOT.env)
