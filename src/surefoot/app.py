"""The object that an app makes."""

import inspect
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from sqlalchemy import URL, Engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.blocking import run_blocking
from surefoot.core.caller import Caller
from surefoot.core.errors import ConfigurationError, ErrorCode, import_extra
from surefoot.core.keyring import Keyring
from surefoot.core.limits import Written
from surefoot.db.runner import EngineRunner
from surefoot.db.scope import SessionScope
from surefoot.idempotency import aliases
from surefoot.idempotency.api import Keys
from surefoot.idempotency.functions import KeyedCall, Terms
from surefoot.idempotency.store import KeyStore
from surefoot.operations.api import Operations
from surefoot.operations.definitions import OperationOptions
from surefoot.operations.starting import RegisteredOperation
from surefoot.ratelimit.direct import DirectLimit, RateLimitStatus
from surefoot.ratelimit.usage import Selection, Usage, read_usage
from surefoot.runtime import Runtime
from surefoot.service import Service

if TYPE_CHECKING:
    from fastapi import FastAPI

    from surefoot.web.installed_app import Options

T = TypeVar("T")
Dependency = Callable[..., Any]
Authenticate = Dependency | Sequence[Dependency] | Mapping[str, Dependency]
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
        authenticate: Authenticate = (),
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
        self._authenticate = authenticate
        self._identify = identify
        self._envelope = envelope

    @cached_property
    def _options(self) -> "Options":
        # Imported late, so that a queue consumer never loads FastAPI.
        from surefoot.openapi import amending
        from surefoot.web.authentication import Authentication
        from surefoot.web.dependencies import SessionDependencies
        from surefoot.web.installed_app import Options

        authentication = Authentication(self._authenticate, self._identify)
        sessions = SessionDependencies(self._service, self._envelope)
        return Options(self._service, authentication, sessions, self._envelope, amending)

    def install(
        self,
        app: "FastAPI",
        *,
        authenticate: Authenticate = (),
        identify: Identify | None = None,
    ) -> None:
        """Protect every route of `app`, whether it is added before or after this call.

        Name `authenticate` and `identify` here instead where they need this Surefoot's session.
        """
        from surefoot.web.authentication import Authentication
        from surefoot.web.failures import ask_handlers
        from surefoot.web.install import install
        from surefoot.web.operations import install_operations

        options = self._options
        if authenticate or identify:
            given = Authentication(authenticate or self._authenticate, identify or self._identify)
            if self._authenticate and given.dependencies != options.authentication.dependencies:
                raise ConfigurationError("`authenticate` is given twice; name it in one place.")
            self._authenticate = authenticate or self._authenticate
            self._identify = given.identify
            options.authentication = given
        install_operations(install(options, app))
        self._service.operations.hooks.exception_handlers.append(partial(ask_handlers, app))

    def operation(
        self, name: str, **options: Unpack[OperationOptions]
    ) -> Callable[[Callable[..., Any]], RegisteredOperation]:
        """Register a function as a long-running operation, under a name that must not change.

        It takes one typed input, and may take `session` and `context`. The session's writes
        commit with the result. With `batch`, it is started with a list and called for each item,
        and each item commits or fails alone. `cancellable=False` refuses a client's cancellation,
        and `concurrency` limits how many run at once, across all workers. `schedule` is a cron
        line, in `timezone` or else in UTC, at whose times the operation starts by itself.
        """
        if callable(name):
            raise ConfigurationError('Name the operation: @surefoot.operation("orders.export").')
        return lambda function: self._service.operations.register(name, function, options)

    @cached_property
    def operations(self) -> Operations:
        """Read, cancel, resume and retry this service's operations, and send them events."""
        return operations_of(self._service)

    @cached_property
    def keys(self) -> Keys:
        """Find this service's idempotency keys, list those that need a person, and release them."""
        return keys_of(self._service)

    def console(self, *, guard: Dependency) -> "FastAPI":
        """The pages for the person on call, as an app to mount. It needs the `console` extra.

        `guard` is a FastAPI dependency that raises unless the request is an operator's. Whoever
        passes it sees every caller's inputs and results.
        """
        return console_of(self._service, guard)

    def use_celery(self, celery: Any, **task_options: Any) -> None:
        """Have this Celery app's workers run the operations. `queue=` and the like pass through."""
        self._service.operations.use_celery(celery, **task_options)

    @property
    def session(self) -> Callable[..., Awaitable[AsyncSession]]:
        """The dependency for `async def` handlers. Its writes commit with the key's record."""
        return self._options.sessions.by_kind[True]

    @property
    def sync_session(self) -> Callable[..., Awaitable[Session]]:
        """The dependency for `def` handlers. Its writes commit with the key's record."""
        return self._options.sessions.by_kind[False]

    @property
    def engine(self) -> Engine:
        """A blocking engine on the service's database, for the app's migrations and scripts."""
        return self._service.database.sync_runner.engine

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[AsyncSession]:
        """An ordinary session, for code outside a request."""
        pools = (await self._service.runtime()).pools
        scope = _standalone(self._service, pools.for_requests(is_async=True))
        try:
            yield scope.session
        finally:
            await scope.close()

    def open_sync_session(self) -> AbstractContextManager[Session]:
        """An ordinary blocking session, for code outside a request."""
        return sync_session_of(self._service)

    async def run_once(self, function: Callable[..., Awaitable[T]], **terms: Unpack[Terms]) -> T:
        """Call `function(payload)` once for this principal, use case and key.

        A `session` parameter gets the library's session, and a `derived_key` parameter gets a key
        to pass on. A repeat returns the stored result, or raises the stored failure as an
        `ApiError`. A function that takes `session` runs again if it failed before any commit.
        """
        return await self._run_once(await self._service.runtime(), function, terms)  # type: ignore[no-any-return]

    def run_once_sync(self, function: Callable[..., T], **terms: Unpack[Terms]) -> T:
        """`run_once` for blocking code. The function runs in the calling thread."""
        if inspect.iscoroutinefunction(function):
            raise TypeError("This function is async; use `await surefoot.run_once(...)`.")
        return run_blocking(self._run_once(self._service.blocking_runtime(), function, terms))  # type: ignore[no-any-return]

    async def _run_once(self, runtime: Runtime, function: Callable[..., Any], terms: Terms) -> Any:
        terms = {"commit_on_success": self._service.commit_on_success, **terms}
        call = KeyedCall(function, terms, runtime.errors)
        return await call.run(runtime.keys, runtime.pools, runtime.keyring, runtime.settings)

    async def hit(
        self, principal: Caller | str, name: str, limits: Written, *, cost: int = 1
    ) -> RateLimitStatus:
        """Count `cost` uses of `name` against `limits`, all or none, exactly across processes."""
        return await (await self._direct_limit(principal, name, limits)).hit(cost)

    def hit_sync(
        self, principal: Caller | str, name: str, limits: Written, *, cost: int = 1
    ) -> RateLimitStatus:
        """`hit` for blocking code."""
        return self._service.portal.call(self.hit(principal, name, limits, cost=cost))

    @asynccontextmanager
    async def limit_failures(
        self, principal: Caller | str, name: str, limits: Written
    ) -> AsyncIterator[None]:
        """Count the block against `limits` if it raises, and raise a 429 once they are used up."""
        limit = await self._direct_limit(principal, name, limits)
        async with limit.attempt(self._service.errors):
            yield

    async def _direct_limit(
        self, principal: Caller | str, name: str, limits: Written
    ) -> DirectLimit:
        runtime = await self._service.runtime()
        limiter, keyring, settings = runtime.limiter, runtime.keyring, runtime.settings
        return DirectLimit(limiter, keyring, settings, principal, name, limits)

    async def usage(
        self, principal: Caller | str | None = None, **selection: Unpack[Selection]
    ) -> list[Usage]:
        """What a caller, or an `address` on a `route`, has used of each limit."""
        return await usage_of(self._service, principal, reset=False, **selection)

    def usage_sync(
        self, principal: Caller | str | None = None, **selection: Unpack[Selection]
    ) -> list[Usage]:
        """`usage` for blocking code."""
        return self._service.portal.call(self.usage(principal, **selection))

    async def reset_usage(
        self, principal: Caller | str | None = None, **selection: Unpack[Selection]
    ) -> list[Usage]:
        """Set those counts to zero, and give what they were."""
        return await usage_of(self._service, principal, reset=True, **selection)

    def reset_usage_sync(
        self, principal: Caller | str | None = None, **selection: Unpack[Selection]
    ) -> list[Usage]:
        """`reset_usage` for blocking code."""
        return self._service.portal.call(self.reset_usage(principal, **selection))

    async def check_ready(self) -> None:
        """Raise DEPENDENCY_UNAVAILABLE, a 503, unless the database can take a write's key now."""
        await (await self._service.runtime()).pools.check_ready()

    async def aclose(self) -> None:
        """Close what this event loop opened. An installed app's shutdown does it for you."""
        await self._service.aclose()

    def close(self) -> None:
        """Close what the blocking methods opened."""
        self._service.close()


@contextmanager
def sync_session_of(service: Service) -> Iterator[Session]:
    scope = _standalone(service, service.database.sync_runner)
    try:
        yield scope.session
    finally:
        run_blocking(scope.close())


def _standalone(service: Service, runner: EngineRunner) -> SessionScope:
    service.database.check_session_kind(runner.is_async)
    scope = SessionScope(runner, service.sessions[runner.is_async])
    # A script may pause for as long as it likes.
    scope.limits_idling = False
    return scope


def operations_of(service: Service) -> Operations:
    async def stored_realm(realm: str) -> str:
        return await (await service.runtime()).pools.own.transact(aliases.stored_realm, realm)

    return Operations(service.operations, stored_realm)


def keys_of(service: Service) -> Keys:
    async def open_store() -> tuple[KeyStore, Keyring]:
        runtime = await service.runtime()
        return runtime.keys, runtime.keyring

    return Keys(open_store, service.portal, service.clock)


def console_of(service: Service, guard: Dependency) -> "FastAPI":
    if not callable(guard):
        raise ConfigurationError("The console needs a guard: console(guard=require_admin).")
    for module in ("jinja2", "jsonschema"):
        import_extra(module, "console")
    from surefoot.console.app import create_app
    from surefoot.console.pages import Api

    usage = partial(usage_of, service)
    return create_app(Api(operations_of(service), keys_of(service), usage), guard)


async def usage_of(
    service: Service, principal: Caller | str | None, *, reset: bool, **selection: Unpack[Selection]
) -> list[Usage]:
    runtime = await service.runtime()
    if realm := selection.get("realm"):
        selection["realm"] = await runtime.pools.own.transact(aliases.stored_realm, realm)
    return await read_usage(runtime.limiter, runtime.keyring, principal, reset=reset, **selection)
