"""Starting an operation, in the transaction of the session that starts it."""

import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from ulid import ULID

from surefoot.core.caller import Caller
from surefoot.core.errors import ConfigurationError
from surefoot.core.quantities import Duration, parse_delay, parse_duration
from surefoot.db.leases import new_owner
from surefoot.db.scope import SessionScope, scope_of
from surefoot.operations import table
from surefoot.operations.definitions import Definition
from surefoot.operations.job import Job
from surefoot.operations.runner import Runner
from surefoot.operations.sealing import Seal, Starter
from surefoot.operations.states import Accepted, OperationStatus
from surefoot.operations.store import OperationStore


class StartOptions(TypedDict, total=False):
    caller: Caller | None
    after: Duration | None
    wait: Duration | None


class Started(NamedTuple):
    id: str
    definition: Definition
    # The seconds for which the response is to wait for it.
    wait: float
    scope: SessionScope

    async def exists(self, store: OperationStore) -> bool:
        """Whether its row is still there. The handler may have rolled it back."""
        if not self.scope.is_in_transaction:
            return await store.run(table.find, self.id) is not None
        begin = self.scope.begin_transaction
        found = await self.scope.runner.call(lambda: table.find(begin().connection, self.id))
        return found is not None


class RequestOperations(Protocol):
    """What starting an operation needs of a request. Its origin has it as `operations`."""

    runner: Runner
    store: OperationStore
    started: list[Started]

    def starter_for(self, caller: Caller | None) -> Starter: ...


class Runners(NamedTuple):
    """For a session that serves no request: the running event loop's runner, and the portal's."""

    of_loop: Callable[[], Awaitable[Runner]]
    blocking: Callable[[], Runner]


class Operation:
    """What `Surefoot.operation` turns a function into. `function` is the function itself."""

    def __init__(self, definition: Definition, runners: Runners) -> None:
        self.name = definition.name
        self.function = definition.function
        self._definition = definition
        self._runners = runners

    async def start(
        self, session: AsyncSession, input: Any = None, **options: Unpack[StartOptions]
    ) -> Accepted:
        """Enqueue it in the session's transaction, so it exists only if the session's writes do.

        In a request or in `run_once`, the session is committed once the work has succeeded. In a
        script it is committed now, unless it was in a transaction already.
        It belongs to the request's caller, unless `caller` names another. `after` delays it. With
        `wait`, the response waits that long to give the operation's result in place of the 202.
        """
        if not isinstance(session, AsyncSession):
            raise TypeError("This session is blocking; call start_sync().")
        scope = self._scope_of(session.sync_session)
        store = (_parent_of(scope) or await self._runners.of_loop()).store
        return await scope.runner.call(
            self._enqueue, session.sync_session, scope, store, input, options
        )

    def start_sync(
        self, session: Session, input: Any = None, **options: Unpack[StartOptions]
    ) -> Accepted:
        """`start` for a blocking session."""
        if not isinstance(session, Session):
            raise TypeError("This session is async; call `await start()`.")
        scope = self._scope_of(session)
        store = (_parent_of(scope) or self._runners.blocking()).store
        return self._enqueue(session, scope, store, input, options)

    def _enqueue(
        self,
        session: Session,
        scope: SessionScope,
        store: OperationStore,
        input: Any,
        options: StartOptions,
    ) -> Accepted:
        parent, caller = _parent_of(scope), options.get("caller")
        request: RequestOperations | None = None if isinstance(parent, Job) else parent
        after, wait = self._read_times(options, request)
        starter: Starter = parent.starter_for(caller) if parent else Starter(caller)
        definition = self._definition
        encoded, items = definition.encode_input(input, store.errors)
        # Not counted up from the last id, as an anonymous operation has no other protection.
        id = str(ULID.from_bytes((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(10)))
        sealed = Seal(store.keyring, id).close_input(starter, encoded)
        tenant, principal = starter.owner(store.keyring)
        # In a script, a transaction that was open before this call is the script's to commit.
        commits_now = not (scope.is_managed or session.in_transaction())
        session.flush()
        scope.commits_on_success |= scope.is_managed
        scope.refuse_to_block_loop()
        transaction = scope.begin_transaction()
        runner = request.runner if request is not None and wait else None
        worker = new_owner() if runner and not after and self._can_begin_at_commit(runner) else None
        table.insert(
            transaction.connection,
            worker=worker,
            id=id,
            name=self.name,
            tenant=tenant,
            principal=principal,
            input=sealed,
            items=items,
            cancellable=int(definition.is_cancellable),
            after_ms=round(after * 1000),
            wait_ms=round(wait * 1000) or None,
            lease=store.leases.duration_ms,
        )
        transaction.possible_writes += 1
        transaction.is_promised = True
        if runner is not None:
            claimed = worker and table.Claimed(id, self.name, worker, sealed, is_new=True)
            transaction.on_commit += (partial(_begin, runner, claimed or None),)
        if commits_now:
            session.commit()
        if request is not None:
            request.started.append(Started(id, definition, wait, scope))
        url = starter.status_url(id)
        return Accepted(operation_id=id, status_url=url, status=OperationStatus.PENDING)

    def _read_times(
        self, options: StartOptions, request: RequestOperations | None
    ) -> tuple[float, float]:
        for unknown in options.keys() - StartOptions.__annotations__.keys():
            raise TypeError(f"start() has no argument named {unknown}.")
        after, wait = options.get("after"), options.get("wait")
        seconds = parse_duration(wait) if wait else 0
        if seconds and (request is None or self._definition.is_batch):
            raise TypeError("`wait` is for the response to a request, and not for a batch.")
        return parse_delay(after) if after else 0, seconds

    def _can_begin_at_commit(self, runner: Runner) -> bool:
        """Whether it is claimed from the start, which saves a commit."""
        definition = self._definition
        return definition.may_have_steps and runner.can_begin_at_once and not definition.concurrency

    def _scope_of(self, session: Session) -> SessionScope:
        if (scope := scope_of(session)) is None:
            raise ConfigurationError(
                f"Start {self.name} with one of Surefoot's sessions, so that both commit together."
            )
        return scope


def _begin(runner: Runner, claimed: table.Claimed | None) -> None:
    if claimed is None:
        runner.loop.call_soon_threadsafe(runner.look_now)
    else:
        runner.loop.call_soon_threadsafe(runner.begin, claimed)


def _parent_of(scope: SessionScope) -> Any:
    """The `RequestOperations` or the `Job` that the session serves, if any."""
    return getattr(scope.origin, "operations", scope.origin)
