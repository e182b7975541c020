"""Starting an operation, in the transaction of the session that starts it."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Protocol, TypedDict, TypeVar, Unpack

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.core.caller import Caller, realm_of
from surefoot.core.errors import ConfigurationError
from surefoot.core.quantities import Duration, parse_delay, parse_duration
from surefoot.db.scope import SessionScope, scope_of
from surefoot.db.tracking import TrackedTransaction
from surefoot.operations import table
from surefoot.operations.definitions import Definition
from surefoot.operations.job import Job
from surefoot.operations.runner import Runner
from surefoot.operations.sealing import Starter, new_id
from surefoot.operations.states import Accepted, OperationStatus
from surefoot.operations.store import OperationStore

T = TypeVar("T")


class StartOptions(TypedDict, total=False):
    caller: Caller | None
    after: Duration | None
    at: datetime | None
    unique: str | None
    wait: Duration | None


class Started(NamedTuple):
    """An operation that a request has started."""

    id: str
    definition: Definition
    # The seconds for which the response is to wait for the operation.
    wait: float
    scope: SessionScope
    transaction: TrackedTransaction

    async def exists(self, store: OperationStore) -> bool:
        """Whether the operation's row is still there. The handler may have rolled it back."""
        if _surely_keeps_start(self.transaction):
            return True
        if not self.scope.is_in_transaction:
            return await store.run(table.find, self.id) is not None
        begin = self.scope.begin_transaction
        found = await self.scope.runner.call(lambda: table.find(begin().connection, self.id))
        return found is not None


class RequestOperations(Protocol):
    """What starting an operation needs of a request. A session's origin has it as `operations`."""

    runner: Runner
    store: OperationStore
    started: list[Started]

    def starter_for(self, caller: Caller | None) -> Starter: ...


class Runners(NamedTuple):
    """The ways to find a runner outside a request."""

    # The runner of the running event loop.
    of_loop: Callable[[], Awaitable[Runner]]
    # The runner on the private event loop that serves blocking code.
    blocking: Callable[[], Runner]


class Writer:
    """The app's session, for a start or an event that must commit with the app's own rows."""

    def __init__(self, session: Session, scope: SessionScope, store: OperationStore) -> None:
        self.scope = scope
        self.store = store
        self.owner = _owner_of(scope)
        self._session = session

    def begin(self) -> TrackedTransaction:
        """Return the session's transaction, which a request or `run_once` will now commit."""
        scope = self.scope
        scope.commits_on_success |= scope.is_managed
        scope.refuse_to_block_loop()
        self._session.flush()
        return scope.begin_transaction()

    def note_write(self, on_commit: Callable[[], object]) -> None:
        """Tell the transaction of a write that went straight to the driver.

        `on_commit` runs after the outer COMMIT, even if a savepoint has undone the write.
        """
        transaction = self.scope.begin_transaction()
        transaction.possible_writes += 1
        transaction.is_promised = True
        transaction.on_commit += (on_commit,)

    def run(self, write: Callable[["Writer"], T]) -> T:
        # In a script or a background task, commit here, unless a transaction is already open. That
        # one may hold locks, a cursor, or changes that the handler has abandoned.
        commits_now = not (self.scope.is_managed or self._session.in_transaction())
        result = write(self)
        if commits_now:
            self._session.commit()
        return result


async def write_in(session: AsyncSession, runners: Runners, write: Callable[[Writer], T]) -> T:
    if not isinstance(session, AsyncSession):
        raise TypeError("This session is blocking; call the method that ends in _sync.")
    scope = _require_scope(session.sync_session)
    store = (_owner_of(scope) or await runners.of_loop()).store
    return await scope.runner.call(Writer(session.sync_session, scope, store).run, write)


def write_in_sync(session: Session, runners: Runners, write: Callable[[Writer], T]) -> T:
    if not isinstance(session, Session):
        raise TypeError("This session is async; await the method without _sync.")
    scope = _require_scope(session)
    return Writer(session, scope, (_owner_of(scope) or runners.blocking()).store).run(write)


class RegisteredOperation:
    """An operation that can be started. `Surefoot.operation` turns a function into one.

    Attributes:
        name (str): The name under which the operation is registered.
        function (Callable): The undecorated function, which a unit test can call.
    """

    def __init__(self, definition: Definition, runners: Runners) -> None:
        self.name = definition.name
        self.function = definition.function
        self.definition = definition
        self._runners = runners

    async def start(
        self, session: AsyncSession, input: Any = None, **options: Unpack[StartOptions]
    ) -> Accepted:
        """Enqueue the operation in the session's transaction, so that both commit or neither does.

        In a request or in `run_once`, Surefoot commits the session once the work has succeeded.
        In a script or a background task, this call commits the session, unless it was already in a
        transaction.

        Args:
            session: One of Surefoot's async sessions.
            input: The operation's input, or a list of inputs for a batch.

        Keyword Args:
            caller (Caller): Who owns the operation. The default is the request's caller.
            after (Duration): A delay before the operation begins, such as `"1h"`.
            at (datetime): The time at which the operation begins. It must have a time zone.
            unique (str): If an unfinished operation has the same name, caller and `unique` value,
                that operation is returned and no new one starts.
            wait (Duration): How long the response waits for the operation. If the operation ends
                in time, the client gets its result or its error in place of the 202.

        Returns:
            The `operation_id` and the `status_url`. Return it from the handler to answer 202.
        """
        return await write_in(session, self._runners, partial(self._enqueue, input, options))

    def start_sync(
        self, session: Session, input: Any = None, **options: Unpack[StartOptions]
    ) -> Accepted:
        """`start` for a blocking session."""
        return write_in_sync(session, self._runners, partial(self._enqueue, input, options))

    def _enqueue(self, input: Any, options: StartOptions, writer: Writer) -> Accepted:
        for unknown in options.keys() - StartOptions.__annotations__.keys():
            raise TypeError(f"start() has no argument named {unknown}.")
        store, owner, definition = writer.store, writer.owner, self.definition
        request: RequestOperations | None = None if isinstance(owner, Job) else owner
        delay = _read_delay(options, store.clock.now())
        wait = parse_duration(stated) if (stated := options.get("wait")) else 0
        if wait and (request is None or definition.is_batch):
            raise TypeError("`wait` is for the response to a request, and not for a batch.")
        caller = options.get("caller")
        starter = owner.starter_for(caller) if owner else Starter(caller, realm_of(caller))
        tenant, principal = starter.owner(store.keyring)
        if (unique := options.get("unique")) is not None:
            if not (isinstance(unique, str) and unique):
                raise TypeError(f'`unique` must be a string such as "order:7", not {unique!r}.')
            unique = store.keyring.digest("unique", self.name, tenant, principal, unique)[:16].hex()
        encoded, items = definition.encode_input(input, store.errors)
        sealed = store.seal(id := new_id()).encrypt_input(starter, encoded)
        runner = request.runner if request and wait and not (delay or unique) else None
        transaction = writer.begin()
        worker = (
            runner.reserve(transaction) if runner and self._can_begin_at_commit(runner) else None
        )
        unfinished = table.insert(
            transaction.connection,
            worker=worker,
            id=id,
            name=self.name,
            tenant=tenant,
            principal=principal,
            input=sealed,
            items=items,
            cancellable=int(definition.is_cancellable),
            unique_key=unique,
            after_ms=round(delay * 1000),
            wait_ms=round(wait * 1000) or None,
        )
        if runner and worker:
            claimed = table.Claimed(id, self.name, worker, sealed)
            writer.note_write(partial(_begin_after_commit, runner, claimed, transaction))
        else:
            writer.note_write(store.hooks.nudge_runners)
        accepted = starter.accepted(*unfinished or (id, OperationStatus.PENDING))
        if request is not None:
            started = Started(accepted.operation_id, definition, wait, writer.scope, transaction)
            request.started.append(started)
        return accepted

    def _can_begin_at_commit(self, runner: Runner) -> bool:
        """Whether the row can be inserted as already claimed, which saves a poll and a commit."""
        definition = self.definition
        return definition.may_have_steps and runner.can_begin_at_once and not definition.concurrency


def _begin_after_commit(
    runner: Runner, claimed: table.Claimed, transaction: TrackedTransaction
) -> None:
    claimed = claimed._replace(may_be_rolled_back=not _surely_keeps_start(transaction))
    runner.loop.call_soon_threadsafe(runner.begin_reserved, claimed)


def _surely_keeps_start(transaction: TrackedTransaction) -> bool:
    """Whether the transaction still has the operation's row, known without asking the database.

    A savepoint, a rollback in SQL text and any access to the driver each count as a possible
    write. So if the start is the only possible write, none of them can have removed the row.
    """
    is_standing = transaction.is_open or transaction.has_committed
    return (
        transaction.possible_writes == 1 and is_standing and not transaction.connection.has_failed
    )


def _read_delay(options: StartOptions, now: float) -> float:
    after, at = options.get("after"), options.get("at")
    if at is None:
        return parse_delay(after) if after else 0
    if after is not None:
        raise TypeError("Give start() `after` or `at`, not both.")
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise ValueError(f"`at` must be a datetime with a time zone, not the naive {at!r}.")
    return max(at.timestamp() - now, 0)


def _require_scope(session: Session) -> SessionScope:
    if (scope := scope_of(session)) is None:
        raise ConfigurationError(
            "Pass one of Surefoot's sessions, so that the operation or event commits with its rows."
        )
    return scope


def _owner_of(scope: SessionScope) -> Any:
    """Return the `RequestOperations` or the `Job` that the session serves, if any."""
    return getattr(scope.origin, "operations", scope.origin)
