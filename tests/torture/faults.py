"""The faults. Each gives True only on evidence that it bit, and leaves everything running."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import httpx

from tests.faults.support import execute
from tests.support.services import wait_until
from tests.torture.checker import Finding, Violation
from tests.torture.clients import Clients
from tests.torture.deployment import BOUND, Deployment
from tests.torture.provider import Trouble
from tests.torture.transfers import Fate, Kind

# How long a fault waits for its evidence, in seconds.
_PATIENCE = 8
_TERMINATE = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()
"""


async def _seen(evidence: Callable[[], object], within: float = _PATIENCE) -> bool:
    deadline = time.monotonic() + within
    while not evidence():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.005)
    return True


def _logged(text: str, processes) -> Callable[[], list]:
    """Gives a function that lists a process for each time that it logs `text` from now on."""
    starts = {process: (process.directory / "log").stat().st_size for process in processes}

    def since(process, start):
        with (process.directory / "log").open("rb") as log:
            log.seek(start)
            return [process] * log.read().count(text.encode())

    return lambda: [each for pair in starts.items() for each in since(*pair)]


_COMMITTING = (Kind.PLAIN, Kind.HANDLER_COMMITS, Kind.OWN_SESSION)


class Faults:
    def __init__(self, deployment: Deployment, clients: Clients, chance: random.Random) -> None:
        self._deployment, self._clients, self._chance = deployment, clients, chance
        self._backends = deployment.backends
        self.findings: list[Finding] = []

    async def signal_server(self, signal: str) -> bool:
        """Evidence: it had requests in hand, and clients then suffered as this signal implies."""
        server = self._deployment.pick_server(self._chance)
        setback = {"KILL": "broken", "TERM": "refused", "STOP": "timed out"}[signal]
        if not await _seen(lambda: self._clients.in_flight[server.port]):
            return False
        return await self._signal(server, signal, self._suffered(setback, server.port))

    async def kill_after_commit(self) -> bool:
        """Evidence: handlers had committed and not yet answered, and a retry was then refused."""
        clients, server = self._clients, self._deployment.pick_server(self._chance)
        kinds = (Kind.HANDLER_COMMITS, Kind.LEASED, Kind.RERUN_SAFE)
        transfers = [clients.new(kind, pause=2 * BOUND) for kind in kinds]
        committed = [_logged(f"Committed {each.reference}", [server]) for each in transfers]
        sending = asyncio.gather(*(clients.finish(each, server.port) for each in transfers))
        if await _seen(lambda: all(times() for times in committed), within=2 * BOUND):
            await self._signal(server, "KILL", lambda: True)
        await sending
        await asyncio.gather(*map(clients.finish_everywhere, transfers))
        return any(answer.status == 409 for each in transfers for answer in each.answers)

    async def signal_worker(self, signal: str) -> bool:
        """Evidence: the operation that it was running had to be begun again."""
        transfer = self._clients.new(Kind.OPERATION, pause=0.2)
        # Before its write or after it.
        delay = self._chance.uniform(0, 1.5 * transfer.pause)
        return await self._interrupt(transfer, f"Settling {transfer.reference}", signal, delay)

    async def kill_in_step(self) -> bool:
        """Evidence: a checkout's step or undo had acted, and was then run again."""
        checkout = self._clients.new(Kind.CHECKOUT, pause=0.2)
        step = self._chance.choice(["reserve", "charge", "confirm", "refund", "release"])
        checkout.fate = Fate.UNCONFIRMED if step in ("refund", "release") else Fate.CONFIRMED
        checkout.trouble = Trouble.NONE
        return await self._interrupt(checkout, f"step {step} of {checkout.reference}", "KILL")

    async def crash_postgresql(self) -> bool:
        postgres = self._backends.postgresql
        recovered, refused = _logged("automatic recovery", [postgres]), self._suffered()
        await asyncio.to_thread(postgres.crash)
        await asyncio.to_thread(postgres.start)
        has_bitten = bool(recovered()) and await _seen(refused)
        await self._clients.finish(self._clients.new(Kind.PLAIN))
        return has_bitten

    async def terminate_connections(self) -> bool:
        refused = self._suffered()
        ended = await asyncio.to_thread(execute, self._deployment.url, _TERMINATE)
        return bool(ended) and await _seen(refused, within=2)

    async def make_read_only(self) -> bool:
        """Evidence: PostgreSQL refused a write, and a client got 503. Each server must recover."""
        clients, postgres = self._clients, self._backends.postgresql
        logged, refused = _logged("in a read-only transaction", [postgres]), self._suffered()
        await asyncio.to_thread(postgres.set_read_only, self._deployment.url, True)
        try:
            has_bitten = await _seen(lambda: refused() and logged())
            await asyncio.sleep(self._chance.uniform(0, BOUND))
        finally:
            await asyncio.to_thread(postgres.set_read_only, self._deployment.url, False)
        if self._deployment.setup.database == "pgbouncer":
            # No client can make PgBouncer discard a connection: a failover's script does that.
            await asyncio.to_thread(execute, self._deployment.url, _TERMINATE)
        for port in clients.ports:
            await clients.finish(clients.new(Kind.PLAIN), port, stay=True)
        return has_bitten

    async def cut_after_commit(self) -> bool:
        """Evidence: PostgreSQL confirmed a transfer's COMMIT, and the server never heard of it."""
        wire = self._deployment.wire
        transfer = self._clients.new(self._chance.choice(_COMMITTING))
        earlier, wire.target_text = wire.commits_cut, transfer.reference.encode()
        await self._clients.finish(transfer, self._deployment.servers[0].port)
        wire.target_text = None
        # After the handler's own commit the 503 is stored, and so is not retried.
        is_told = transfer.was_retried or any(answer.status == 503 for answer in transfer.answers)
        return wire.commits_cut > earlier and is_told

    async def hang_up_in_request(self) -> bool:
        """Evidence: the app had asked for the body, of which it got only a part."""
        transfer = self._clients.new(Kind.PLAIN)
        head, gap, body = transfer.request("Expect: 100-continue\r\n").partition(b"\r\n\r\n")
        rest = body[: self._chance.randrange(len(body))]
        status = await self._hang_up(head + gap, rest)
        await self._clients.finish(transfer)
        return status == b"100"

    async def hang_up_in_response(self) -> bool:
        """Evidence: a success had begun to arrive, and the retry was a replay."""
        transfer = self._clients.new(self._chance.choice([Kind.PLAIN, Kind.LARGE]))
        status = await self._hang_up(transfer.request())
        answer = await self._clients.finish(transfer)
        return status == b"201" and answer is not None and answer.is_replay

    async def interrupt_redis(self, *, freeze: bool) -> bool:
        redis = self._backends.redis
        # A server logs an outage once, so it must have got over the last one.
        if not await asyncio.to_thread(self._are_counting):
            return False
        noticed = _logged("rate-limit store is down", self._deployment.servers)
        await asyncio.to_thread(redis.freeze if freeze else redis.kill)
        try:
            return await _seen(noticed, within=2)
        finally:
            await asyncio.to_thread(redis.thaw if freeze else redis.start)

    async def fail_over_redis(self) -> bool:
        """Evidence: the old primary answered READONLY. Counting must resume while it is up."""
        redis = self._backends.redis
        if not await asyncio.to_thread(self._are_counting):
            return False
        with redis.failed_over() as refusals:
            has_bitten = await _seen(refusals, within=2)
            if not await asyncio.to_thread(self._are_counting):
                self.findings.append((Violation.NO_RECOVERY, "uncounted after a Redis failover"))
        return has_bitten

    async def interrupt_object_store(self, *, freeze: bool) -> bool:
        """Evidence: a server failed to store a new large response, or to replay an old one."""
        clients, s3, way = self._clients, self._backends.s3, self._deployment.store
        noticed = _logged("object store failed", self._deployment.servers)
        large = [each for each in clients.transfers if each.kind is Kind.LARGE][:8]
        if freeze:
            s3.freeze()
        else:
            way.is_refusing = True
            way.cut()
        requests = asyncio.gather(*map(clients.finish, [*large, clients.new(Kind.LARGE)]))
        try:
            return await _seen(noticed)
        finally:
            s3.thaw()
            way.is_refusing = False
            await requests

    async def fill_disk(self) -> bool:
        deployment, refused = self._deployment, self._suffered()
        full = _logged("SQLITE_FULL", deployment.servers)
        with deployment.disk.full(deployment.processes):
            # A limit on the size of files silences the logs as well.
            has_bitten = await _seen(full if deployment.disk.is_tmpfs else refused)
            await asyncio.sleep(self._chance.uniform(0, BOUND / 2))
        return has_bitten and refused()

    def _are_counting(self) -> bool:
        def counts(server):
            with suppress(httpx.TransportError):
                return "x-ratelimit-limit" in httpx.get(f"{server.url}/v1/probe").headers

        with suppress(TimeoutError):
            return wait_until(lambda: all(map(counts, self._deployment.servers)), _PATIENCE, "")
        return False

    def _suffered(self, setback: str = "unavailable", port=None) -> Callable[[], bool]:
        earlier = self._clients.count(setback, port)
        return lambda: self._clients.count(setback, port) > earlier

    async def _interrupt(self, transfer, line: str, signal: str, delay: float = 0) -> bool:
        """Signal whoever logs `line` as it runs the transfer's operation, and await a rerun."""
        begun = _logged(line, self._deployment.processes)
        starting = asyncio.create_task(self._clients.finish(transfer))
        try:
            if not await _seen(begun):
                return False
            await asyncio.sleep(delay)
            worker, times = begun()[0], len(begun())
            # Nobody can take over from a frozen holder of SQLite's writer, so do not wait long.
            within = 3 * BOUND if signal == "STOP" and self._deployment.on_sqlite else _PATIENCE
            return await self._signal(worker, signal, lambda: len(begun()) > times, within)
        finally:
            await starting

    async def _signal(self, process, signal: str, evidence, within: float = _PATIENCE) -> bool:
        if signal != "STOP":
            await asyncio.to_thread(process.kill if signal == "KILL" else process.terminate)
            await asyncio.to_thread(process.start)
            return await _seen(evidence, within=2 * BOUND)
        process.freeze()
        try:
            # Sometimes it wakes with its locks and leases, and sometimes they have lapsed.
            await asyncio.sleep(self._chance.uniform(0.5, 1.5) * BOUND)
            return await _seen(evidence, within)
        finally:
            process.thaw()

    async def _hang_up(self, first: bytes, last: bytes = b"") -> bytes | None:
        """Send `first`, read no more than a status, send `last`, and reset the connection."""
        port = self._chance.choice(self._clients.ports)
        with suppress(OSError, EOFError):
            async with (
                asyncio.timeout(_PATIENCE),
                self._clients.hanging_up(port) as (reader, writer),
            ):
                writer.write(first)
                status = (await reader.readexactly(len("HTTP/1.1 200")))[-3:]
                writer.write(last)
                return status
        return None


_ANYWHERE = {
    **{
        f"{whom}-sig{signal.lower()}": partial(send, signal=signal)
        for whom, send in (("server", Faults.signal_server), ("worker", Faults.signal_worker))
        for signal in ("KILL", "TERM", "STOP")
    },
    "server-killed-after-commit": Faults.kill_after_commit,
    "worker-killed-in-step": Faults.kill_in_step,
    "hang-up-in-request": Faults.hang_up_in_request,
    "hang-up-in-response": Faults.hang_up_in_response,
    "redis-stopped": partial(Faults.interrupt_redis, freeze=False),
    "redis-frozen": partial(Faults.interrupt_redis, freeze=True),
    "redis-failover": Faults.fail_over_redis,
    "object-store-stopped": partial(Faults.interrupt_object_store, freeze=False),
    "object-store-frozen": partial(Faults.interrupt_object_store, freeze=True),
}
_ON_POSTGRESQL = {
    "postgresql-crash": Faults.crash_postgresql,
    "postgresql-read-only": Faults.make_read_only,
    "connections-terminated": Faults.terminate_connections,
    "cut-after-commit": Faults.cut_after_commit,
}
_ON_SQLITE = {"disk-full": Faults.fill_disk}
FAULTS = _ANYWHERE | _ON_POSTGRESQL | _ON_SQLITE


def kinds_for(database: str) -> list[str]:
    if database == "upgrade":
        return [kind for kind in FAULTS if kind.endswith(("sigkill", "sigterm", "after-commit"))]
    return [*_ANYWHERE, *(_ON_SQLITE if database == "sqlite" else _ON_POSTGRESQL)]
