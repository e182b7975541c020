from contextlib import ExitStack
from functools import partial

import pytest
from anyio.from_thread import start_blocking_portal

from surefoot.client import (
    AsyncRetryTransport,
    RetryTransport,
    iter_items,
    iter_items_async,
    wait_for_result,
    wait_for_result_async,
)
from tests.client.support import ANA, NO_TLS, serve


class Sync:
    """A client with the retrying transport, and the helpers bound to it."""

    def __init__(self, stack, httpx, inner, deadline, **options):
        transport = RetryTransport(inner or httpx.HTTPTransport(verify=NO_TLS), deadline=deadline)
        client = stack.enter_context(httpx.Client(transport=transport, **options))
        self.request = client.request
        self.wait_for_result = partial(wait_for_result, client)
        self.items = lambda url, **options: list(iter_items(client, url, **options))

    def body(self, *chunks):
        yield from chunks


class Async:
    """The same calls on the async twins, so that each test is written once."""

    def __init__(self, stack, httpx, inner, deadline, **options):
        self._portal = stack.enter_context(start_blocking_portal())
        inner = inner or httpx.AsyncHTTPTransport(verify=NO_TLS)
        client = httpx.AsyncClient(
            transport=AsyncRetryTransport(inner, deadline=deadline), **options
        )
        stack.enter_context(self._portal.wrap_async_context_manager(client))

        async def items(url, **options):
            return [item async for item in iter_items_async(client, url, **options)]

        self.request = self._blocking(client.request)
        self.wait_for_result = self._blocking(partial(wait_for_result_async, client))
        self.items = self._blocking(items)

    async def body(self, *chunks):
        for chunk in chunks:
            yield chunk

    def _blocking(self, function):
        return lambda *args, **options: self._portal.call(partial(function, *args, **options))


@pytest.fixture(params=["httpx", "httpx2"])
def httpx(request):
    return pytest.importorskip(request.param)


@pytest.fixture(params=[Sync, Async], ids=["sync", "async"])
def connect(request, httpx):
    def connect(url, inner=None, *, deadline=30, headers=ANA, **options):
        options |= {"base_url": url, "headers": headers}
        return request.param(stack, httpx, inner, deadline, **options)

    with ExitStack() as stack:
        yield connect


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    with serve(f"sqlite:///{tmp_path_factory.mktemp('shop')}/app.db") as server:
        yield server
