"""A worker's row and lock, by which other workers know that it is alive."""

import pytest

from surefoot import policy
from tests.db.conftest import execute
from tests.faults.relay import Relay
from tests.idempotency.shop import Gate, code, create, until

pytestmark = pytest.mark.anyio

LOCK_HOLDERS = """
    SELECT pid, client_port FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND granted
        AND datname = current_database()
"""
LAST_RENEWAL = "SELECT max(renewed_at) FROM surefoot.workers"


@pytest.mark.parametrize("may_terminate", [True, False])
async def test_renewals_resume_while_the_server_keeps_the_connection_that_was_lost(
    open_shop, postgres_url, role, may_terminate
):
    execute(postgres_url, f"CREATE SCHEMA surefoot AUTHORIZATION {role.name}")
    if not may_terminate:
        execute(postgres_url, "REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC")
    with Relay(role.url) as relay:
        owner, other = open_shop(relay.url, database_timeout="2s"), open_shop(role.url)
        gate = Gate()
        for shop in owner, other:
            shop.route(lambda session: gate.stop() or create(session), policy(rerun_safe=True))
        request = owner.start()
        await gate.reached()
        await until(lambda: execute(postgres_url, LOCK_HOLDERS))
        [(lost_pid, port)] = execute(postgres_url, LOCK_HOLDERS)
        [link] = (each for each in list(relay.links) if each.server.getsockname()[1] == port)
        link.is_silent = True
        [(now,)] = execute(postgres_url, "SELECT extract(epoch FROM clock_timestamp()) * 1000")

        await until(lambda: (execute(postgres_url, LAST_RENEWAL)[0][0] or 0) > now + 1000)
        [(holder, _)] = execute(postgres_url, LOCK_HOLDERS)
        assert (holder != lost_pid) is may_terminate
        assert code(await other.post()) == (409, "IDEMPOTENT_IN_FLIGHT")
        gate.open()
        assert ((await request).status_code, other.titles()) == (201, ["a"])
