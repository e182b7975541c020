"""The old release and this code, serving one PostgreSQL database at once."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.faults.support import execute
from tests.releases.source import why_release_cannot_run
from tests.support.server import Server
from tests.support.services import wait_until
from tests.torture.clients import Clients
from tests.torture.deployment import APP, UPGRADES, Backends
from tests.torture.transfers import Kind, Transfer
from tests.torture.trial import run_trial
from tests.torture.upgrade import Upgrade


@pytest.fixture(scope="module")
def backends():
    if reason := why_release_cannot_run():
        pytest.skip(reason)
    with Backends() as backends:
        yield backends


@pytest.mark.parametrize("setup", UPGRADES, ids=str)
def test_no_key_takes_effect_twice_in_a_rolling_upgrade(backends, setup):
    kinds = ["server-killed-after-commit", "worker-sigkill"]
    outcome = run_trial(setup, backends, seed=1, writes=200, faults=4, kinds=kinds)
    assert outcome.findings == []
    assert outcome.bitten == dict.fromkeys(kinds, 2)
    assert outcome.figures["  run by the release, replayed by this code"]
    assert outcome.figures["  run by this code, replayed by the release"]


@pytest.fixture
def upgrade(backends):
    """The first server has been upgraded, and has migrated the database."""
    with ExitStack() as stack:
        upgrade = Upgrade(UPGRADES[0], backends, stack)
        upgrade.servers[0].restart()
        yield upgrade


def test_after_the_migration_the_old_release_goes_on_serving_but_cannot_start(upgrade):
    new, old, _ = upgrade.servers
    transfer = Transfer.draw(random.Random(1), Kind.HANDLER_COMMITS, pause=2)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(send, transfer, new)
        wait_until(lambda: f"Committed {transfer.reference}" in new.log, 20, "not committed")
        # It knows no record whose answer is still to come, but it runs nothing.
        assert send(transfer, old).code == "IDEMPOTENT_RESULT_UNAVAILABLE"
    assert send(transfer, old).content == first.result().content
    assert execute(upgrade.url, "SELECT receipt FROM transfers") == [(first.result().receipt,)]

    late = Server(APP, env={**new.env, **upgrade.release_env})
    with pytest.raises(RuntimeError, match="written by a newer Surefoot"), late:
        pass


def send(transfer, server):
    async def finish():
        with closing(Clients([server.port], "")) as clients:
            return await clients.finish(transfer)

    return asyncio.run(finish())
