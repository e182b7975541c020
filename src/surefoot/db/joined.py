"""A session that joins an outer transaction, which only the library commits."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Transaction, event
from sqlalchemy.orm import Session, SessionTransaction

from surefoot.core.errors import ConfigurationError
from surefoot.db.connection import DriverConnection
from surefoot.db.factory import SessionFactory, sync_side
from surefoot.db.runner import EngineRunner
from surefoot.db.scope import SessionScope


class JoinedScope(SessionScope):
    """The scope of an operation or a step. Its `commit()` marks a point for `rollback()`."""

    def __init__(self, runner: EngineRunner, factory: SessionFactory, lock: int) -> None:
        """The `factory` comes from `adapt`."""
        super().__init__(runner, factory)
        self.state.lock = lock
        self.state.commits_on_success = True
        # Its lease bounds its locks.
        self.state.idle_limit = 0
        self.state.before_commit = _refuse_commit
        # Once set, it is raised at the session's next statement.
        self.interruption: type[BaseException] | None = None
        self._connection: DriverConnection | None = None
        # What the session's transaction has joined: the outer one, or a savepoint in it.
        self._joined: Transaction | None = None
        self._has_marked_work = False
        # The count of changes at the session's last commit() or rollback().
        self._decided_at = 0
        self._record: Callable[[DriverConnection], None] | None = None
        session = sync_side(self.session)
        if factory.reaches_other_engines and type(session).get_bind is Session.get_bind:
            raise _other_engine()
        self._route = session.get_bind
        session.get_bind = self._join  # type: ignore[method-assign]
        session.join_transaction_mode = "rollback_only"

    @property
    def has_uncommitted_work(self) -> bool:
        return self._is_dirty() or (self.has_changes and self.state.changes != self._decided_at)

    async def commit_with(self, record: Callable[[DriverConnection], None]) -> None:
        """Commit the session's work together with `record`, or neither if that raises."""
        self.refuse_if_closed_early()
        await self.give_way()
        await self.runner.call(self._commit_with, record)

    def give_up_writer(self) -> None:
        """For a thread that is left behind with the one writer. It can commit nothing."""
        if self._connection is not None and self._connection.turn is not None:
            self._connection.roll_back_if_idle()

    async def close(self) -> None:
        await super().close()
        # It points back here, and a cycle would leave each session to the garbage collector.
        vars(self.sync_session).pop("get_bind", None)

    def _commit_with(self, record: Callable[[DriverConnection], None]) -> None:
        session = sync_side(self.session)
        # It commits in the last `before_commit`, so the app's hooks fall on their usual sides.
        if len(session.dispatch.before_commit) > 1:
            event.listen(session, "before_commit", lambda _: self._commit_outer(session, record))
        else:
            self._record = record
        self._commit(None)
        if self._connection is None or not self._connection.commits:
            raise RuntimeError("The session's commit() did not reach the operation's transaction.")
        # Here, as it would take a blocking session another trip to a thread.
        self._release(drop_pending=False)

    def _commit_outer(self, session: Session, record: Callable[[DriverConnection], None]) -> None:
        if session.in_nested_transaction():
            return
        session.flush()
        connection = self._begin()
        if not connection.is_open_on_driver():
            connection.try_lock()
        connection.leave_read_only()
        record(connection)
        self.state.before_commit = self._joined = self._record = None
        connection.commit()
        self.state.before_commit = _refuse_commit

    def _join(self, *args: Any, **kwargs: Any) -> DriverConnection:
        if self.interruption is not None:
            raise self.interruption
        if self._route(*args, **kwargs) is not self._engine:
            raise _other_engine()
        if self._connection is not None and self._joined is not None:
            return self._connection
        connection, joins_savepoint = self._begin(), self._has_marked_work
        self._joined = (
            connection.begin_nested() if joins_savepoint else connection.get_transaction()
        )
        return connection

    def _begin(self) -> DriverConnection:
        if self._connection is None:
            opened = self._engine.connect()
            # Statements under `gather` all come here at once, and must share one transaction.
            self._connection = self._connection or opened
            if opened is not self._connection:
                opened.close()
        connection = self._connection
        if not connection.in_transaction():
            if self._has_marked_work:
                raise RuntimeError("The operation's transaction was ended behind its session.")
            connection.begin()
        return connection

    @staticmethod
    def _before_commit(session: Session) -> None:
        if (scope := _scope_of(session)) is not None and scope._record is not None:
            scope._commit_outer(session, scope._record)

    @staticmethod
    def _mark(session: Session) -> None:
        scope = _scope_of(session)
        if scope is not None and scope._joined and not session.in_nested_transaction():
            joined, scope._joined = scope._joined, None
            if scope._has_marked_work:
                joined.commit()
            else:
                # On SQLite a savepoint takes the writer, which reading alone must not.
                scope._has_marked_work = scope._begin().has_written()

    @staticmethod
    def _drop_unmarked(session: Session, transaction: SessionTransaction) -> None:
        scope = _scope_of(session) if transaction.parent is None else None
        if scope is None:
            return
        scope._decided_at = scope.state.changes
        if scope._joined is not None:
            joined, scope._joined = scope._joined, None
            joined.close()

    @classmethod
    def adapt(cls, factory: SessionFactory) -> SessionFactory:
        """A factory for these scopes. Listeners cost much less there than on each session."""
        factory = factory.copy()
        factory.listen("before_commit", cls._before_commit)
        factory.listen("after_commit", cls._mark)
        factory.listen("after_transaction_end", cls._drop_unmarked)
        return factory

    def _release(self, drop_pending: bool) -> None:
        try:
            super()._release(drop_pending)
        finally:
            if self._connection is not None:
                self._connection.close()


def _scope_of(session: Session) -> JoinedScope | None:
    """Not through `session.info`, which the app may clear."""
    scope = getattr(session.get_bind, "__self__", None)
    return scope if isinstance(scope, JoinedScope) else None


def _refuse_commit(_connection: DriverConnection) -> None:
    raise RuntimeError("An operation's writes commit with its result; commit only its session.")


def _other_engine() -> ConfigurationError:
    return ConfigurationError(
        "The session has `binds`, or its get_bind() chose another engine, whose writes could not "
        "commit with an operation's result. In an operation, it must use `self.bind`."
    )
