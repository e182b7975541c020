"""Keyed writes that arrive at a set rate however slow the answers are, which wrk cannot send."""

import asyncio
import random
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from benchmarks.workloads import Workload
from tests.support.server import Server
from tests.support.services import HOST

TIMEOUT = 10
NO_ANSWER = 0
# Well within the 5 s after which uvicorn closes an idle connection.
_REUSE_WITHIN = 2
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Outcome(NamedTuple):
    status: int
    is_counted: bool
    sent: float
    ended: float


class Traffic:
    """Sends one workload, on as many connections as it takes, and keeps every outcome."""

    def __init__(self, server: Server, workload: Workload) -> None:
        self.outcomes: list[Outcome] = []
        self._port = server.port
        self._idle: list[tuple[float, _Connection]] = []
        body = workload.body()
        self._head = (
            f"{workload.method} {workload.path} HTTP/1.1\r\nHost: {HOST}:{server.port}\r\n"
            f"Accept: application/json\r\nContent-Type: {workload.content_type}\r\n"
            f"Content-Length: {len(body)}\r\n"
        )
        self._body = body

    async def arrive(self, users: Sequence[int], per_second: float, seconds: float) -> None:
        """Send at random moments, the same in every run, and wait for the last answer."""
        chance, due = random.Random(0), time.perf_counter()
        end = due + seconds
        async with asyncio.TaskGroup() as requests:
            while (due := due + chance.expovariate(per_second)) < end:
                if (early := due - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                requests.create_task(self.send(chance.choice(users)))

    async def send(self, user: int) -> Outcome:
        own = f"Authorization: Bearer token-{user}\r\nIdempotency-Key: {uuid.uuid4()}\r\n\r\n"
        sent, status, head = time.perf_counter(), NO_ANSWER, b""
        with suppress(OSError, asyncio.IncompleteReadError):
            async with asyncio.timeout(TIMEOUT):
                head = await self._exchange((self._head + own).encode() + self._body)
            status = int(head.split(maxsplit=2)[1])
        outcome = Outcome(status, b"x-ratelimit-limit" in head.lower(), sent, time.perf_counter())
        self.outcomes.append(outcome)
        return outcome

    def close(self) -> None:
        while self._idle:
            _, (_, writer) = self._idle.pop()
            writer.close()

    async def _exchange(self, request: bytes) -> bytes:
        reader, writer = await self._connection()
        try:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(_LENGTH.search(head)[1]))
        except BaseException:
            writer.close()
            raise
        self._idle.append((time.perf_counter(), (reader, writer)))
        return head

    async def _connection(self) -> _Connection:
        while self._idle:
            since, (reader, writer) = self._idle.pop()
            if time.perf_counter() - since < _REUSE_WITHIN and not reader.at_eof():
                return reader, writer
            writer.close()
        return await asyncio.open_connection(HOST, self._port)
