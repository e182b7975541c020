"""`check_ready` fails while the database could not take a write, and only then."""

import pytest

from surefoot import policy
from tests.faults.relay import Relay
from tests.idempotency.shop import Gate, Order, code
from tests.support.services import Postgres

pytestmark = pytest.mark.anyio

NOT_READY = (503, "DEPENDENCY_UNAVAILABLE")


@pytest.fixture
def open_probed(open_shop):
    def open_probed(database, **options):
        shop = open_shop(database, rate_limit_enabled=True, **options)

        @shop.app.get("/ready", status_code=204, dependencies=[policy(rate_limited=False)])
        async def ready():
            await shop.surefoot.check_ready()

        return shop, lambda: shop.client.get("/ready")

    return open_probed


async def assert_recovers(probe):
    """Each connection from before may cost one probe."""
    assert [(await probe()).status_code for _ in range(4)][-1] == 204


@pytest.fixture(scope="module")
def own_postgres():
    with Postgres(fsync=False) as server:
        yield server


async def test_a_stopped_database_is_not_ready_until_it_is_back(open_probed, own_postgres):
    _, probe = open_probed(own_postgres.create_database())
    assert (await probe()).status_code == 204
    own_postgres.stop()
    for _ in range(2):
        assert code(refused := await probe()) == NOT_READY
        assert "retry-after" in refused.headers
    own_postgres.start()
    await assert_recovers(probe)


async def test_a_database_that_gives_no_answer_is_not_ready(open_probed, postgres_url):
    with Relay(postgres_url) as relay:
        _, probe = open_probed(relay.url)
        assert (await probe()).status_code == 204
        for link in list(relay.links):
            link.is_silent = True
        assert code(await probe()) == NOT_READY
        relay.cut()
        await assert_recovers(probe)


async def test_a_read_only_database_is_not_ready_until_a_primary_is_found(
    open_probed, postgres_url, failover
):
    _, probe = open_probed(postgres_url)
    assert (await probe()).status_code == 204
    with failover():
        for _ in range(4):
            assert code(await probe()) == NOT_READY
    await assert_recovers(probe)


async def test_a_busy_service_is_ready(open_probed, database_url):
    shop, probe = open_probed(database_url, database_pool_size=1)
    gate = Gate()

    def hold_the_only_connection(session):
        session.add(Order(title="slow"))
        session.flush()
        gate.stop()
        session.commit()

    shop.route(hold_the_only_connection)
    slow = shop.start()
    await gate.reached()
    assert (await probe()).status_code == 204
    gate.open()
    assert (await slow).status_code == 201
