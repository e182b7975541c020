"""The ways to reach Redis."""

import asyncio
import re
from contextlib import ExitStack, contextmanager

import pytest
from redis import Redis as Client

from surefoot import ConfigurationError, RequestCost, policy
from tests.ratelimit.test_outages import relay
from tests.support.server import PROJECT_ROOT
from tests.support.services import HOST, Redis, free_port, wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]


class Cluster(Redis):
    """One node that owns every slot."""

    slots = (0, 16383)

    def _command(self):
        self.bus_port = getattr(self, "bus_port", None) or free_port()
        cluster = ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
        return [*super()._command(), *cluster, "--cluster-require-full-coverage", "no"]

    def run(self, *command):
        with Client.from_url(self.url, decode_responses=True) as client:
            return client.execute_command(*command)

    def start(self):
        super().start()
        with Client.from_url(self.url, decode_responses=True) as client:
            if not client.execute_command("CLUSTER", "SLOTS"):
                client.execute_command("CLUSTER", "ADDSLOTSRANGE", *self.slots)
            wait_until(lambda: client.cluster("info")["cluster_state"] == "ok", 30, "no cluster")


@contextmanager
def two_shards():
    with ExitStack() as stack:
        first, second = nodes = Cluster(), Cluster()
        first.slots, second.slots = (0, 8191), (8192, 16383)
        for node in nodes:
            stack.enter_context(node)
        first.run("CLUSTER", "MEET", HOST, second.port, second.bus_port)
        wait_until(
            lambda: all(len(n.run("CLUSTER", "SLOTS")) == 2 for n in nodes), 30, "no meeting"
        )
        yield nodes


def cluster_url(node):
    return node.url.replace("redis", "redis+cluster")


async def callers_on(shop, node):
    """Count a request of each of 20 callers, and give those whose counters went to `node`."""
    found = set()
    for caller in (f"user{number}" for number in range(20)):
        keys = node.run("DBSIZE")
        await shop.surefoot.hit(caller, "probe", "9/day")
        found |= {caller} if node.run("DBSIZE") > keys else set()
    return found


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


@pytest.mark.parametrize("kind", ["database 1", "cluster"])
async def test_the_manuals_permissions_are_enough(start, warnings, kind):
    async def refund_after_a_reset(cost: RequestCost):
        await shop.surefoot.reset_usage("bob")
        cost.settle(0)

    manual = (PROJECT_ROOT / "docs" / "reference" / "rate-limits.md").read_text()
    (command,) = re.findall(r"^ACL SETUSER surefoot .*", manual, re.MULTILINE)
    with Cluster() if kind == "cluster" else Redis() as server:
        with Client.from_url(server.url) as client:
            client.execute_command(*command.split())
        url = cluster_url(server) if kind == "cluster" else f"{server.url[:-1]}1"
        shop = await start(rate_limit_store=url.replace("//", "//surefoot:PASSWORD@"))
        assert await shop.statuses(4, "/me", "ana") == [200, 200, 200, 429]
        assert [usage.used for usage in await shop.surefoot.reset_usage("ana")] == [3]
        shop.add("/ask", policy(cost=3), handler=refund_after_a_reset)
        assert await shop.statuses(1, "/ask", "bob") == [200]
        assert await shop.statuses(4, "/me", "bob") == [200, 200, 200, 429]
    assert not any("store is down" in warning for warning in warnings())


@pytest.mark.long
@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("freeze", "thaw")])
async def test_only_the_callers_of_a_failed_shard_go_uncounted(start, warnings, fail, recover):
    async def counted(shop):
        answers = await asyncio.gather(*(shop.get("/me", caller) for caller in everyone))
        assert {answer.status_code for answer in answers} == {200}
        headers = (answer.headers for answer in answers)
        return {c for c, h in zip(everyone, headers, strict=True) if "x-ratelimit-limit" in h}

    everyone = [f"user{number}" for number in range(20)]
    options = {"rate_limit": "9999/hour", "rate_limit_timeout": "1s"}
    with two_shards() as (failing, healthy):
        # The node in the URL is the one that fails.
        shop = await start(rate_limit_store=cluster_url(failing), **options)
        unaffected = await callers_on(shop, healthy)
        assert 0 < len(unaffected) < 20
        getattr(failing, fail)()
        late = await start(rate_limit_store=cluster_url(healthy), **options)
        for worker in (shop, shop, late, late):
            assert await counted(worker) == unaffected
            await asyncio.sleep(0.3)
        assert [f":{failing.port} " in warning for warning in warnings()] == [True, True]
        getattr(failing, recover)()
        async with asyncio.timeout(30):
            while len(await counted(shop)) < 20:
                await asyncio.sleep(0.1)


@pytest.mark.long
async def test_counting_follows_a_hash_slot_to_another_shard(start, warnings):
    with two_shards() as nodes:
        shop = await start(rate_limit_store=cluster_url(nodes[0]), rate_limit="9/hour")
        assert await shop.remaining("/me", "ana") == 8
        old, new = nodes if nodes[0].run("KEYS", "*3600*") else nodes[::-1]
        (key,) = old.run("KEYS", "*3600*")
        slot = old.run("CLUSTER", "KEYSLOT", key)
        new.run("CLUSTER", "SETSLOT", slot, "IMPORTING", old.run("CLUSTER", "MYID"))
        old.run("CLUSTER", "SETSLOT", slot, "MIGRATING", new_id := new.run("CLUSTER", "MYID"))
        old.run("MIGRATE", HOST, new.port, key, 0, 5000)
        assert await shop.remaining("/me", "ana") == 7
        for node in (new, old):
            node.run("CLUSTER", "SETSLOT", slot, "NODE", new_id)
        assert [await shop.remaining("/me", "ana") for _ in range(2)] == [6, 5]
        old.kill()
        assert await shop.remaining("/me", "ana") == 4


@pytest.mark.long
async def test_an_anonymous_request_may_count_on_two_shards(start):
    with two_shards() as nodes:
        shop = await start(rate_limit_store=cluster_url(nodes[0]))
        shop.add("/find", policy(limits="2/hour", shared="search"), signed_in=False)
        for host in range(12):
            peer = f"198.51.100.{host}"
            assert await shop.statuses(3, "/find", peer=peer) == [200, 200, 429]
