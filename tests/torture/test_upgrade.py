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


@pytest.fixture
def upgrade(backends):
    with ExitStack() as stack:
        yield Upgrade(UPGRADES[0], backends, stack)


def test_after_the_migration_the_old_release_finishes_its_keys_but_claims_none(upgrade):
    new, old, _ = upgrade.servers
    chance = random.Random(1)
    running = Transfer.draw(chance, Kind.LEASED, pause=8)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(post, running, old)
        wait_until(lambda: f"Committed {running.reference}" in old.log, 20, "not committed")
        new.restart()
        for kind in Kind.PLAIN, Kind.LEASED:
            assert post(Transfer.draw(chance, kind), old).code == "DEPENDENCY_UNAVAILABLE"
    assert post(running, new).content == first.result().content
    assert execute(upgrade.url, "SELECT receipt FROM transfers") == [(first.result().receipt,)]

    late = Server(APP, env={**new.env, **upgrade.release_env})
    with pytest.raises(RuntimeError, match="written by a newer Surefoot"), late:
        pass


def post(transfer, server):
    """Send it once, whatever the answer."""

    async def exchange():
        with closing(Clients([server.port], "")) as clients:
            return await clients._exchange(server.port, transfer.request())

    return asyncio.run(exchange())
