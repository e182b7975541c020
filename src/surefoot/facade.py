"""The object that an app makes."""

import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from sqlalchemy import URL, Engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.caller import Caller
from surefoot.core.errors import ConfigurationError, ErrorCode
from surefoot.core.limits import Written
from surefoot.db.unit import Unit
from surefoot.idempotency.functions import KeyedCall, Terms
from surefoot.operations.definitions import Operation
from surefoot.ratelimit.direct import RateLimitStatus, hit
from surefoot.service import Service

if TYPE_CHECKING:
    from fastapi import FastAPI

    from surefoot.fastapi.setup import Setup

T = TypeVar("T")
Dependency = Callable[..., Any]
Identify = Callable[..., Caller | Awaitable[Caller | None] | None]


class Surefoot:
    """Idempotency keys, rate limits and one REST contract for a service.

    Every other keyword is a setting: `rate_limit="10/second"` stands for `APP_RATE_LIMIT`.
    Settings are read at start-up, not here.
    """

    def __init__(
        self,
        database: str | URL | Engine | AsyncEngine | None = None,
        *,
        authenticate: Dependency | Sequence[Dependency] = (),
        identify: Identify | None = None,
        envelope: bool = True,
        errors: Iterable[ErrorCode] = (),
        session_factory: Callable[..., AsyncSession] | None = None,
        sync_session_factory: Callable[..., Session] | None = None,
        commit_on_success: bool = False,
        **settings: Any,
    ) -> None:
        self._service = Service(
            database=database,
            errors=errors,
            sessions=session_factory,
            sync_sessions=sync_session_factory,
            commit_on_success=commit_on_success,
            settings=settings,
        )
        self._web_options = (_listed(authenticate), identify, envelope)

    @cached_property
    def _web(self) -> "Setup":
        # Imported late, so that a queue consumer never loads FastAPI.
        from surefoot.fastapi.setup import Setup

        return Setup(self._service, *self._web_options)

    def install(
        self,
        app: "FastAPI",
        *,
        authenticate: Dependency | Sequence[Dependency] = (),
        identify: Identify | None = None,
    ) -> None:
        """Protect every route of `app`, whether it is added before or after this call.

        Name `authenticate` and `identify` here instead where they need this Surefoot's session.
        """
        from surefoot.fastapi.app import InstalledApp
        from surefoot.fastapi.operations import install_operations

        web, given = self._web, _listed(authenticate)
        if given and web.authenticators and given != list(web.authenticators):
            raise ConfigurationError("`authenticate` is given twice; name it in one place.")
        if given or identify:
            web.authenticate_with(given or web.authenticators, identify or web.identify)
        site = InstalledApp(web, app)
        site.install()
        install_operations(site)

    def operation(
        self, name: str, *, batch: bool = False
    ) -> Callable[[Callable[..., Any]], Operation]:
        """Register a function as a long-running operation, under a name that must not change.

        It takes one typed input, and may take `session` and `context`. The session's writes
        commit with the result. With `batch`, it is started with a list and called for each item,
        and each item commits or fails alone.
        """
        if callable(name):
            raise ConfigurationError('Name the operation: @surefoot.operation("orders.export").')
        service = self._service
        return lambda function: service.operations.add(Operation(service, name, function, batch))

    def use_celery(self, celery: Any, **task_options: Any) -> None:
        """Have this Celery app's workers run the operations. `queue=` and the like pass through."""
        self._service.operations.use_celery(celery, **task_options)

    @property
    def session(self) -> Callable[..., Awaitable[AsyncSession]]:
        """The dependency for `async def` handlers. Its writes commit with the key's record."""
        return self._web.session

    @property
    def sync_session(self) -> Callable[..., Awaitable[Session]]:
        """The dependency for `def` handlers. Its writes commit with the key's record."""
        return self._web.sync_session

    @property
    def engine(self) -> Engine:
        """A blocking engine on the service's database, for the app's migrations and scripts."""
        return self._service.database.sync_lane.engine

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[AsyncSession]:
        """An ordinary session, for code outside a request."""
        unit = Unit((await self._service.runtime()).async_lane)
        try:
            yield unit.session
        finally:
            await unit.close()

    @contextmanager
    def open_sync_session(self) -> Iterator[Session]:
        """An ordinary blocking session, for code outside a request."""
        with Unit(self._service.database.sync_lane).session as session:
            yield session

    async def run_once(self, function: Callable[..., Awaitable[T]], **terms: Unpack[Terms]) -> T:
        """Call `function(payload)` once for this principal, use case and key.

        A `session` parameter gets the library's session and makes it exactly once; without one
        it is never twice. A `derived_key` parameter gets a key to pass on. A repeat returns the
        stored result, and a refusal is an `ApiError`.
        """
        call = KeyedCall(self._service, function, terms)
        try:
            if (result := await call.begin(is_async=True)) is None:
                try:
                    value = await call.invoke()
                except Exception as error:
                    result = await call.finish(None, error)
                else:
                    result = await call.finish(value, None)
        finally:
            await call.close()
        return call.value(result)  # type: ignore[no-any-return]

    def run_once_sync(self, function: Callable[..., T], **terms: Unpack[Terms]) -> T:
        """`run_once` for blocking code. The function runs in the calling thread."""
        if inspect.iscoroutinefunction(function):
            raise TypeError("This function is async; use `await surefoot.run_once(...)`.")
        call, wait_for = KeyedCall(self._service, function, terms), self._service.portal.call
        try:
            # Inside the `try`, as a signal handler may raise while this thread waits.
            if (result := wait_for(call.begin(is_async=False))) is None:
                try:
                    value = contextvars.copy_context().run(call.invoke)
                except Exception as error:
                    result = wait_for(call.finish(None, error))
                else:
                    result = wait_for(call.finish(value, None))
        finally:
            if call.is_open:
                wait_for(call.close())
        return call.value(result)  # type: ignore[no-any-return]

    async def hit(self, principal: Caller | str, name: str, limits: Written) -> RateLimitStatus:
        """Count one use of `name` against `limits`, exactly across processes."""
        return await hit(await self._service.runtime(), principal, name, limits)

    def hit_sync(self, principal: Caller | str, name: str, limits: Written) -> RateLimitStatus:
        """`hit` for blocking code."""
        return self._service.portal.call(self.hit(principal, name, limits))

    async def aclose(self) -> None:
        """Close what this event loop opened. An installed app's shutdown does it for you."""
        await self._service.aclose()

    def close(self) -> None:
        """Close what the blocking methods opened."""
        self._service.close()


def _listed(authenticate: Dependency | Sequence[Dependency]) -> list[Dependency]:
    return [authenticate] if callable(authenticate) else list(authenticate)
