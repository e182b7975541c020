"""Clients that retry until they have a final answer.

They speak HTTP on bare sockets, which leaves the cores to the servers and lets them hang up at
any byte.
"""

import asyncio
import json
import random
import re
import socket
import struct
import time
from collections import Counter
from contextlib import asynccontextmanager

from tests.support.services import HOST
from tests.torture.transfers import Answer, Fate, Flow, Kind, Transfer

# With no final answer after this many seconds, a key or an operation counts as stuck.
STUCK = 90
_LENGTH = re.compile(rb"content-length: (\d+)")
_RETRY_AFTER = re.compile(rb"retry-after: (\d+)")
_SENT_TO_BOTH = 0.03


class Clients:
    def __init__(self, ports: list[int], seed: str, *, left_out: tuple[Kind, ...] = ()) -> None:
        self.ports = ports
        self.transfers: list[Transfer] = []
        self.finished = self.given_up = 0
        # Attempts that had to be repeated, by port and by what went wrong.
        self.setbacks: Counter[tuple[int, str]] = Counter()
        self.in_flight: Counter[int] = Counter()
        # Apart from the rest, so that a seed gives the same transfers whatever the timing.
        self._workload = random.Random(f"{seed} workload")
        self._chance = random.Random(f"{seed} clients")
        self._left_out = left_out
        self._idle = {port: [] for port in ports}

    def count(self, setback: str, port: int | None = None) -> int:
        return sum(self.setbacks[each, setback] for each in ([port] if port else self.ports))

    def new(self, kind: Kind | None = None, pause: float = 0) -> Transfer:
        transfer = Transfer.draw(self._chance if kind else self._workload, kind, pause)
        if transfer.kind in self._left_out:
            return self.new()
        self.transfers.append(transfer)
        return transfer

    async def keep_paying(self, has_enough) -> None:
        while not has_enough():
            transfer = self.new()
            if self._workload.random() < _SENT_TO_BOTH:
                await self.finish_everywhere(transfer)
            else:
                await self.finish(transfer)
            is_accepted = any(answer.status == 202 for answer in transfer.answers)
            if transfer.flow is Flow.WEBHOOK and is_accepted:
                await self._insist(transfer, transfer.webhook())
            if transfer.fate is Fate.CANCELLED and is_accepted:
                await self._insist(transfer, transfer.cancellation())
            self.finished += 1

    async def finish(self, transfer: Transfer, port=None, *, stay=False) -> Answer | None:
        """The first attempt goes to `port`, and with `stay` the others do too."""
        if answer := await self._insist(transfer, transfer.request(), port, stay):
            transfer.answers.append(answer)
        return answer

    async def finish_everywhere(self, transfer: Transfer) -> None:
        await asyncio.gather(*(self.finish(transfer, port) for port in self.ports))

    async def follow(self, transfer: Transfer, deadline: float) -> None:
        """Poll the transfer's operation until it ends."""
        while answer := await self._insist(transfer, transfer.poll()):
            transfer.report = json.loads(answer.body).get("data") if answer.status == 200 else None
            if not answer.retry_after or time.monotonic() > deadline:
                return
            await asyncio.sleep(0.1)

    @asynccontextmanager
    async def hanging_up(self, port: int):
        """A connection that ends in a reset, as when a client crashes."""
        reader, writer = await asyncio.open_connection(HOST, port)
        try:
            at_once = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
            yield reader, writer
        finally:
            writer.transport.abort()

    def close(self) -> None:
        for connections in self._idle.values():
            for _, writer in connections:
                writer.close()

    async def _insist(self, transfer: Transfer, request: bytes, port=None, stay=False):
        deadline = time.monotonic() + STUCK
        # Impatient at first, so that retries overlap the attempts that they repeat.
        patience, pause = self._chance.uniform(0.3, 1.5), 0.01
        port = port or self._chance.choice(self.ports)
        while time.monotonic() < deadline:
            try:
                async with asyncio.timeout(patience):
                    answer = await self._exchange(port, request)
            except TimeoutError:
                setback, patience = "timed out", min(patience * 2, 10)
            except ConnectionRefusedError:
                setback = "refused"
            except (OSError, EOFError):
                setback = "broken"
            else:
                if not (setback := _reason_to_retry(answer)):
                    return answer
            self.setbacks[port, setback] += 1
            transfer.was_retried = True
            # Sooner than Retry-After asks: a polite client would miss the races.
            await asyncio.sleep(self._chance.uniform(0, pause))
            pause = min(pause * 2, 0.3)
            port = port if stay else self._chance.choice(self.ports)
        transfer.is_stuck = True
        self.given_up += 1
        return None

    async def _exchange(self, port: int, request: bytes) -> Answer:
        idle = self._idle[port]
        while idle and (idle[-1][0].at_eof() or idle[-1][1].is_closing()):
            idle.pop()[1].close()
        reader, writer = idle.pop() if idle else await asyncio.open_connection(HOST, port)
        self.in_flight[port] += 1
        try:
            writer.write(request)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = _LENGTH.search(head)
            body = await reader.readexactly(int(length[1])) if length else b""
        except BaseException:
            writer.transport.abort()
            raise
        finally:
            self.in_flight[port] -= 1
        if length and b"connection: close" not in head:
            idle.append((reader, writer))
        else:
            writer.close()
        wait = _RETRY_AFTER.search(head)
        is_replay = b"idempotent-replayed: true" in head
        is_from_release = b"x-version: old" in head
        return Answer(
            int(head[9:12]), body, is_replay, int(wait[1] if wait else 0), is_from_release
        )


def _reason_to_retry(answer: Answer) -> str | None:
    """Anything else is final, a 500 or a 503 without Retry-After included."""
    if answer.code == "IDEMPOTENT_IN_FLIGHT":
        return "in flight"
    if answer.code == "DEPENDENCY_UNAVAILABLE" and answer.retry_after:
        return "unavailable"
    return None
