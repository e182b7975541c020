"""`Surefoot`, the object through which an app uses the library."""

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
from surefoot.core.caller import Caller, realm_of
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
    """Idempotency keys, rate limits, operations and one REST contract for a service.

    Make one for the service, and call `install` with the FastAPI app. Making it opens no
    connection and reads no setting: both happen at start-up, or on first use.

    Args:
        database: The app's PostgreSQL or SQLite database, as a URL or a SQLAlchemy engine.
            The default is `APP_DATABASE_URL`.
        authenticate: The FastAPI dependency that authenticates a request. For a service with
            several kinds of caller, a list of such dependencies, or a dict that names each.
        identify: A function that turns the result of `authenticate` into a `Caller`. It is not
            needed if `authenticate` returns a `Caller`.
        envelope: Whether to wrap responses in the `success`, `data` and `meta` envelope. `False`
            is protection-only mode, which leaves the app's own bodies and statuses as they are.
        errors: The app's own error codes, to add to the built-in ones.
        session_factory: The app's own `AsyncSession` class or `async_sessionmaker`.
        sync_session_factory: The app's own `Session` class or `sessionmaker`.
        commit_on_success: Whether Surefoot commits the session when a handler succeeds. The
            handler's rows and the stored response then commit in one transaction.
        **settings: Any setting, named in lower case and without `APP_`. For example,
            `rate_limit="10/second"` takes the place of `APP_RATE_LIMIT`.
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
        # These modules are imported late, so that a queue consumer never loads FastAPI.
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
        """Protect every route of a FastAPI app, whether it is added before or after this call.

        Args:
            app: The app to protect.
            authenticate: As for `Surefoot`. Pass it here if the dependency itself needs
                `surefoot.session`, and so cannot be defined before the `Surefoot` exists.
            identify: As for `Surefoot`.

        Raises:
            ConfigurationError: If `Surefoot` was given a different `authenticate`.
        """
        from surefoot.web.authentication import Authentication
        from surefoot.web.failures import ask_handlers
        from surefoot.web.install import install
        from surefoot.web.operations import install_operations

        options = self._options
        if authenticate or identify:
            given = Authentication(authenticate or self._authenticate, identify or self._identify)
            if self._authenticate and given.dependencies != options.authentication.dependencies:
                raise ConfigurationError(
                    "`authenticate` is given twice; pass it to Surefoot() or to install(), "
                    "not to both."
                )
            self._authenticate = authenticate or self._authenticate
            self._identify = given.identify
            options.authentication = given
        install_operations(install(options, app))
        self._service.operations.hooks.exception_handlers.append(partial(ask_handlers, app))

    def operation(
        self, name: str, **options: Unpack[OperationOptions]
    ) -> Callable[[Callable[..., Any]], RegisteredOperation]:
        """Return a decorator that registers a function as a long-running operation.

        The function takes one typed input, and may also take parameters named `session` and
        `context`. What it writes through `session` commits together with its result.

        Args:
            name: The name under which the operation is stored. Keep it across releases.
            **options: Any of the keyword arguments below.

        Keyword Args:
            batch (bool): Start the operation with a list, and call the function for each item.
                Each item commits or fails on its own.
            cancellable (bool): `False` refuses a client's request to cancel the operation.
            concurrency (int): How many of these operations may run at once, across all workers.
            schedule (str): A cron line. The operation starts by itself at those times.
            timezone (str): The time zone of `schedule`, such as `"Europe/Berlin"`, or else UTC.

        Returns:
            The decorator. Call `start` on the decorated function to start an operation.
        """
        if callable(name):
            raise ConfigurationError('Name the operation: @surefoot.operation("orders.export").')
        return lambda function: self._service.operations.register(name, function, options)

    @cached_property
    def operations(self) -> Operations:
        """The API to read, cancel, resume and retry operations, and to send them events."""
        return operations_of(self._service)

    @cached_property
    def keys(self) -> Keys:
        """The API to find idempotency keys, list those that need an operator, and release them."""
        return keys_of(self._service)

    def console(self, *, guard: Dependency) -> "FastAPI":
        """Build the operators' web console. It needs the `console` extra.

        Args:
            guard: A FastAPI dependency that raises unless the request comes from an operator.
                Returning `None` admits the request, and returning any other falsy value refuses
                it. So `return row and row.is_admin` admits every user who has no row.
                Whoever the guard admits can see every caller's inputs and results.

        Returns:
            An app to mount, as in `app.mount("/ops", surefoot.console(guard=require_admin))`.
        """
        return console_of(self._service, guard)

    def use_celery(self, celery: Any, **task_options: Any) -> None:
        """Have a Celery app's workers run the operations.

        Args:
            celery: The Celery app.
            **task_options: Options for the Celery task that runs them, such as `queue`.
        """
        self._service.operations.use_celery(celery, **task_options)

    @property
    def session(self) -> Callable[..., Awaitable[AsyncSession]]:
        """The FastAPI dependency that gives an `async def` handler an `AsyncSession`.

        If the request has an idempotency key, the key's record commits with the session's writes.
        """
        return self._options.sessions.by_kind[True]

    @property
    def sync_session(self) -> Callable[..., Awaitable[Session]]:
        """The FastAPI dependency that gives a `def` handler a blocking `Session`.

        If the request has an idempotency key, the key's record commits with the session's writes.
        """
        return self._options.sessions.by_kind[False]

    @property
    def engine(self) -> Engine:
        """A blocking engine on the service's database, for the app's migrations and scripts."""
        return self._service.database.sync_runner.engine

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[AsyncSession]:
        """Open an `AsyncSession` outside a request, with `async with`. Commit it yourself."""
        pools = (await self._service.runtime()).pools
        scope = _standalone_scope(self._service, pools.for_requests(is_async=True))
        try:
            yield scope.session
        finally:
            await scope.close()

    def open_sync_session(self) -> AbstractContextManager[Session]:
        """Open a blocking `Session` outside a request, with `with`. Commit it yourself."""
        return sync_session_of(self._service)

    async def run_once(self, function: Callable[..., Awaitable[T]], **terms: Unpack[Terms]) -> T:
        """Call `function(payload)` once for each key, as a queue consumer or a webhook needs.

        A later call with the same principal, use case and key gets the stored result.

        Args:
            function: An async function of the payload. It may also take a parameter named
                `session`, for a database session, and one named `derived_key`, for an
                idempotency key to pass on to a provider.
            **terms: The keyword arguments below. The first four are required.

        Keyword Args:
            principal (Caller | str): The caller that the key belongs to, or that caller's id.
            use_case (str): A name for the work, of up to 255 characters.
            key (str): The idempotency key, such as a message's id, of up to 255 characters.
            payload (Any): The function's first argument: bytes, or anything that pydantic can
                write as JSON. A later call with this key must pass an equal payload.
            ttl (str | timedelta): How long the key is remembered, as for `policy`.
            outside_effects (bool): Whether the function acts outside the database.
            rerun_safe (bool): Whether the function may run again if it failed before any commit.
                By default it may if it takes `session` and declares no outside effects.
            commit_on_success (bool): Whether Surefoot commits `session`, as for `policy`.

        Returns:
            The function's result, after a round trip through JSON, on the first call too.

        Raises:
            ApiError: The stored failure of an earlier call, or the reason that the key cannot be
                used, such as `IDEMPOTENT_IN_FLIGHT`. If this call runs the function, the
                function's own exception is raised unchanged.
        """
        return await self._run_once(await self._service.runtime(), function, terms)  # type: ignore[no-any-return]

    def run_once_sync(self, function: Callable[..., T], **terms: Unpack[Terms]) -> T:
        """`run_once` for blocking code.

        Args:
            function: A plain function of the payload. It runs in the calling thread.
            **terms: The keyword arguments of `run_once`.
        """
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
        """Count one use of something against a rate limit that holds across all processes.

        Args:
            principal: The caller to count, or that caller's id. It is stored as a keyed hash.
            name: What is being limited, such as `"sms"`. It appears in logs.
            limits: One limit or several, such as `"10/minute, 100/day"`.
            cost: How much to spend of each limit. If any limit lacks the room, nothing is spent.

        Returns:
            A status that is true if the use is allowed, and false if it is over a limit.
        """
        return await (await self._direct_limit(principal, name, limits)).hit(cost)

    def hit_sync(
        self, principal: Caller | str, name: str, limits: Written, *, cost: int = 1
    ) -> RateLimitStatus:
        """`hit` for blocking code.

        Args:
            principal: The caller to count, or that caller's id.
            name: What is being limited.
            limits: One limit or several.
            cost: How much to spend of each limit.
        """
        return self._service.portal.call(self.hit(principal, name, limits, cost=cost))

    @asynccontextmanager
    async def limit_failures(
        self, principal: Caller | str, name: str, limits: Written
    ) -> AsyncIterator[None]:
        """Limit how often an `async with` block may fail, for example to protect a login.

        Any exception from the block counts as a failure, except a 5xx error or a database outage.

        Args:
            principal: Whose failures to count, such as the name of the account.
            name: What is being attempted, such as `"login"`.
            limits: The failures allowed, such as `"3/15m"`.

        Raises:
            ApiError: A 429, without running the block, once the failures reach a limit.
        """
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
        """Report how much a caller, or an anonymous address, has used of each rate limit.

        Args:
            principal: The caller, or that caller's id. Leave it out to ask about an address.
            **selection: Any of the keyword arguments below.

        Keyword Args:
            name (str): Report only this limit: `"default"`, a route such as `"GET /v1/orders"`,
                or a name that the app gave to `policy(shared=...)` or to `hit`.
            realm (str): If `authenticate` has several entries, the one that the caller used.
            address (str): An IP address, in place of a caller. It needs `route`.
            route (str): The path template of the route that the address calls.

        Returns:
            One entry for each limit of which something has been used.
        """
        return await usage_of(self._service, principal, reset=False, **selection)

    def usage_sync(
        self, principal: Caller | str | None = None, **selection: Unpack[Selection]
    ) -> list[Usage]:
        """`usage` for blocking code.

        Args:
            principal: The caller, or that caller's id. Leave it out to ask about an address.
            **selection: The keyword arguments of `usage`.
        """
        return self._service.portal.call(self.usage(principal, **selection))

    async def reset_usage(
        self, principal: Caller | str | None = None, **selection: Unpack[Selection]
    ) -> list[Usage]:
        """Set the rate-limit counts of a caller, or of an anonymous address, back to zero.

        Args:
            principal: The caller, or that caller's id. Leave it out to reset an address.
            **selection: The keyword arguments of `usage`.

        Returns:
            The usage as it was before the reset.
        """
        return await usage_of(self._service, principal, reset=True, **selection)

    def reset_usage_sync(
        self, principal: Caller | str | None = None, **selection: Unpack[Selection]
    ) -> list[Usage]:
        """`reset_usage` for blocking code.

        Args:
            principal: The caller, or that caller's id. Leave it out to reset an address.
            **selection: The keyword arguments of `usage`.
        """
        return self._service.portal.call(self.reset_usage(principal, **selection))

    async def check_ready(self) -> None:
        """Check that the database can store an idempotency key now, for a readiness probe.

        Raises:
            ApiError: `DEPENDENCY_UNAVAILABLE`, a 503, if it cannot.
        """
        await (await self._service.runtime()).pools.check_ready()

    async def aclose(self) -> None:
        """Close the connections that were opened on the running event loop.

        An app on which Surefoot is installed does this by itself when it shuts down.
        """
        await self._service.aclose()

    def close(self) -> None:
        """Close the connections that the blocking methods opened. Call it as a script ends."""
        self._service.close()


# The functions below take a `Service`, so that the command line and the console can use them too.


@contextmanager
def sync_session_of(service: Service) -> Iterator[Session]:
    scope = _standalone_scope(service, service.database.sync_runner)
    try:
        yield scope.session
    finally:
        run_blocking(scope.close())


def _standalone_scope(service: Service, runner: EngineRunner) -> SessionScope:
    """Make a session that belongs to no request and no idempotency key."""
    service.database.check_session_kind(runner.is_async)
    scope = SessionScope(runner, service.sessions[runner.is_async])
    # Unlike a request, a script may leave its transaction idle for as long as it likes.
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
    """Do the work of `Surefoot.usage`, or with `reset`, of `Surefoot.reset_usage`."""
    runtime = await service.runtime()
    if realm := selection.get("realm"):
        selection["realm"] = await runtime.pools.own.transact(aliases.stored_realm, realm)
    else:
        selection["realm"] = realm_of(principal)
    return await read_usage(runtime.limiter, runtime.keyring, principal, reset=reset, **selection)
