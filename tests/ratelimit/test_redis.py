"""The ways to reach Redis."""

import pytest
from redis import Redis as Client

from surefoot import ConfigurationError
from tests.ratelimit.test_outages import relay
from tests.support.services import HOST, Redis, free_port, wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]


class Cluster(Redis):
    """One node that owns every slot."""

    def _command(self):
        return [*super()._command(), "--cluster-enabled", "yes", "--cluster-port", free_port()]

    def start(self):
        super().start()
        with Client.from_url(self.url, decode_responses=True) as client:
            if not client.execute_command("CLUSTER", "SLOTS"):
                client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            wait_until(lambda: client.cluster("info")["cluster_state"] == "ok", 30, "no cluster")


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
async def test_a_password_is_used_and_a_wrong_one_stops_start_up(start, tls):
    with Redis(password="p@ss/w:rd", tls=tls) as server:
        shop = await start(rate_limit_store=server.url)
        assert await shop.statuses(4, "/me", "ana") == [200, 200, 200, 429]
        assert shop.counter_names()
        with pytest.raises(ConfigurationError, match="password in APP_RATE_LIMIT_STORE") as caught:
            await start(rate_limit_store=server.url.replace("p%40ss", "hunter2"))
        assert "hunter2" not in str(caught.value)


async def test_a_certificate_that_is_not_trusted_stops_start_up(start):
    with Redis(tls=True) as server, pytest.raises(ConfigurationError, match="ssl_ca_certs"):
        await start(rate_limit_store=server.url.partition("?")[0])


@pytest.mark.parametrize(
    "rules", ["~* +@all -eval", "~* +@all -incrby", "~* +@all -get", "~x +@all"]
)
async def test_a_user_who_may_not_count_stops_start_up(start, rules):
    with Redis() as server, Client.from_url(server.url) as client:
        needed = "~surefoot:* +eval +get +incrby +pexpire"
        for name, allowed in {"short": rules, "enough": needed}.items():
            client.execute_command("ACL", "SETUSER", name, "on", ">word", *allowed.split())
        with pytest.raises(ConfigurationError, match="allow it EVAL"):
            await start(rate_limit_store=server.url.replace("//", "//short:word@"))
        shop = await start(rate_limit_store=server.url.replace("//", "//enough:word@"))
        assert await shop.statuses(4, "/status") == [200, 200, 200, 429]


async def test_a_url_of_the_wrong_kind_stops_start_up(start, redis_url):
    with Cluster() as cluster:
        for database in "01":
            with pytest.raises(ConfigurationError, match=r"write redis\+cluster://"):
                await start(rate_limit_store=cluster.url[:-1] + database)
    with pytest.raises(ConfigurationError, match="no cluster"):
        await start(rate_limit_store=redis_url.replace("redis", "redis+cluster"))
    with pytest.raises(ConfigurationError, match="database number"):
        await start(rate_limit_store=f"{redis_url[:-1]}99")


async def test_counting_follows_a_failover_that_leaves_the_old_primary_read_only(start, warnings):
    with Redis() as old, Redis() as new, Client.from_url(old.url) as client:
        ports = [old.port]
        async with relay(lambda: ports[-1]) as port:
            shop = await start(rate_limit_store=f"redis://{HOST}:{port}")
            assert await shop.remaining("/me", "ana") == 2
            client.replicaof(HOST, new.port)
            ports.append(new.port)
            assert await shop.statuses(4, "/me", "bob") == [200, 200, 200, 429]
    assert not any("store is down" in warning for warning in warnings())


async def test_a_valkey_url_works_in_any_letter_case(start, redis_url):
    shop = await start(rate_limit_store=redis_url.replace("redis", " Valkey"))
    assert await shop.statuses(4, "/status") == [200, 200, 200, 429]


async def test_an_unknown_option_in_the_url_stops_start_up(start, redis_url):
    with pytest.raises(ConfigurationError, match="APP_RATE_LIMIT_STORE"):
        await start(rate_limit_store=f"{redis_url}?colour=red")


async def test_a_caller_who_stays_over_the_limit_costs_one_read_a_second(start):
    with Redis() as server, Client.from_url(server.url) as client:
        shop = await start(rate_limit_store=server.url)
        assert await shop.statuses(4, "/status") == [200, 200, 200, 429]
        client.config_resetstat()
        for _ in range(3):
            shop.wait(1.5)
            assert await shop.statuses(5, "/status") == [429] * 5
        commands = client.info("commandstats")
        assert commands["cmdstat_eval"]["calls"] == 3
        assert "cmdstat_incrby" not in commands


async def test_a_cluster_counts_exactly_and_survives_a_restart(start):
    with Cluster() as cluster:
        url = f"redis+cluster://{HOST}:{cluster.port}"
        shop = await start(rate_limit_store=url, rate_limit_algorithm="sliding-window")
        assert await shop.statuses(3, "/search", "ana") == [200, 200, 429]
        with Client.from_url(cluster.url) as client:
            names = client.keys()
            slots = {client.execute_command("CLUSTER", "KEYSLOT", name) for name in names}
        assert len(names) > len(slots) == 1
        assert await shop.statuses(4, "/other", "wrong") == [401, 401, 401, 429]
        cluster.kill()
        assert await shop.statuses(4, "/me", "bob") == [200] * 4
        cluster.start()
        await shop.until_counted()
        assert await shop.statuses(4, "/me", "eve") == [200, 200, 200, 429]
