"""Keyed writes through httpx, one at a time, with and without Surefoot's transport."""

import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import httpx
import uvloop

from benchmarks import checks
from benchmarks.deployment import Deployment
from benchmarks.options import Figures, Options
from benchmarks.workloads import WRITE
from surefoot.client import AsyncRetryTransport, RetryTransport

WARM_UP_SECONDS = 1


def measure(style: Literal["async", "sync"], deployment: Deployment, options: Options) -> Figures:
    retries = deployment.contender.env["BENCH_CLIENT"] == "retrying"
    body = WRITE.body()

    def request() -> dict[str, Any]:
        # The transport adds the key; without one the server would answer 400.
        key = {} if retries else {"Idempotency-Key": str(uuid.uuid4())}
        headers = {"Authorization": "Bearer token-0", "Content-Type": WRITE.content_type, **key}
        return {"url": server.url + WRITE.path, "content": body, "headers": headers}

    async def run_async() -> Figures:
        transport = AsyncRetryTransport() if retries else httpx.AsyncHTTPTransport()
        async with httpx.AsyncClient(transport=transport) as client:
            return await _time(lambda: client.post(**request()), deployment, options)

    async def run_sync() -> Figures:
        with httpx.Client(
            transport=RetryTransport() if retries else httpx.HTTPTransport()
        ) as client:

            async def post() -> httpx.Response:
                return client.post(**request())

            return await _time(post, deployment, options)

    with deployment.server() as server:
        return uvloop.run(run_async() if style == "async" else run_sync())


async def _time(
    post: Callable[[], Awaitable[httpx.Response]], deployment: Deployment, options: Options
) -> Figures:
    async def run(seconds: int) -> Figures:
        before, calls = deployment.order_count(), 0
        started, cpu_before = time.perf_counter(), time.process_time()
        while (elapsed := time.perf_counter() - started) < seconds:
            status = (await post()).status_code
            checks.require(status == WRITE.status, f"a write got {status}")
            calls += 1
        cpu = time.process_time() - cpu_before
        rows = deployment.order_count() - before
        checks.require(rows == calls, f"{rows} rows for {calls} calls")
        return {"per second": calls / elapsed, "client CPU µs each": cpu / calls * 1e6}

    await run(WARM_UP_SECONDS)
    return await run(options.seconds)
