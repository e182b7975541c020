"""Rate-limit counters in PostgreSQL.

They live in an unlogged table, which is fast but is emptied by a database crash. Daily and monthly
counts must survive a crash, so they are also copied to the logged table `durable_counters`. A
counter that is missing from the unlogged table resumes from its copy.
"""

import json
from collections.abc import Mapping, Sequence

from surefoot.core.counters import Changes, durable_among, subtracts
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Rows, Sql

# Rows are locked in the order of their names, so that two workers' batches cannot deadlock. A read
# adds 0 and so takes the row's lock too, because a plain SELECT could miss a concurrent request.
_ADD = Sql("""
    INSERT INTO {own}counters AS c (name, hits, expires_at)
    SELECT key, CAST(value ->> 0 AS bigint), {now} + CAST(value ->> 1 AS bigint)
    FROM json_each(CAST(CAST(:changes AS text) AS json)) ORDER BY key
    ON CONFLICT (name) DO UPDATE SET hits = c.hits + excluded.hits
    RETURNING name, hits
""")
# This commit does not wait for the disk. By default the server flushes it within 0.6 s.
_ADD_AND_COPY = Sql("""
    WITH batch AS (SELECT CAST(CAST(:changes AS text) AS jsonb) AS changes), counted AS (
        INSERT INTO {own}counters AS c (name, hits, expires_at)
        SELECT key, greatest(0, CAST(value ->> 0 AS bigint) + coalesce(
            (SELECT hits FROM {own}durable_counters WHERE name = key COLLATE "C"), 0
        )), {now} + CAST(value ->> 1 AS bigint)
        FROM batch, jsonb_each(changes) ORDER BY key
        ON CONFLICT (name) DO UPDATE
        SET hits = greatest(0, c.hits + (SELECT CAST(changes -> c.name ->> 0 AS bigint) FROM batch))
        RETURNING name, hits, expires_at
    ), copied AS (
        INSERT INTO {own}durable_counters
        SELECT * FROM counted WHERE name = ANY (CAST(:changed AS text[]))
        ON CONFLICT (name) DO UPDATE SET hits = excluded.hits
    )
    SELECT name, hits, set_config('synchronous_commit', 'off', true) FROM counted
""")
_NAMES = Sql("""
    SELECT DISTINCT name FROM (
        SELECT name FROM {own}counters UNION ALL SELECT name FROM {own}durable_counters
    ) AS every WHERE name >= CAST(:prefix AS text) AND name < CAST(:prefix AS text) || '~'
""")
_REAPS = [
    Sql(f"""
        DELETE FROM {{own}}{table} WHERE name IN (
            SELECT name FROM {{own}}{table} WHERE expires_at <= (SELECT {{now}})
            LIMIT 1000 FOR UPDATE SKIP LOCKED
        ) RETURNING 1
    """)
    for table in ("durable_counters", "counters")
]


class PostgresCounters:
    """The `CounterStore` for PostgreSQL."""

    def __init__(self, counting: EngineRunner, own: EngineRunner) -> None:
        """`counting` serves only `add`, so that requests never wait behind other statements."""
        self._counting = counting
        self._own = own

    async def connect(self) -> None:
        await self.add({})

    async def add(self, changes: Changes) -> Mapping[str, int]:
        durable = durable_among(changes)
        # Only the longer statement stops a count at zero. It copies nothing but `changed`.
        sql = _ADD_AND_COPY if durable or subtracts(changes) else _ADD
        changed = [name for name in durable if changes[name][0]]
        rows = await _run(self._counting, sql, changes=json.dumps(changes), changed=changed)
        return {row[0]: row[1] for row in rows}

    async def names(self, prefix: str) -> Sequence[str]:
        return [row[0] for row in await _run(self._own, _NAMES, prefix=prefix)]

    async def reap(self) -> int:
        return sum([len(await _run(self._own, sql)) for sql in _REAPS])

    async def close(self) -> None:
        """Nothing to do: `Pools` owns the runners, and closes them."""


async def _run(runner: EngineRunner, sql: Sql, **parameters: object) -> Rows:
    rows: Rows = await runner.transact_retrying(lambda c: c.run(sql, **parameters))
    return rows
