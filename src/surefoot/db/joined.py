"""A session that joins an outer transaction, which only the library commits."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Transaction, event
from sqlalchemy.orm import Session, SessionTransaction

from surefoot.core.errors import ConfigurationError
from surefoot.db.connection import ManagedConnection
from surefoot.db.factory import SessionFactory, sync_side
from surefoot.db.runner import EngineRunner
from surefoot.db.scope import SessionScope


class JoinedScope(SessionScope):
    """The scope of an operation or a step. Its `commit()` marks a point for `rollback()`."""

    def __init__(self, runner: EngineRunner, factory: SessionFactory, lock: int) -> None:
        super().__init__(runner, factory)
        self.state.lock = lock
        # Its lease bounds its locks.
        self.state.idle_limit = 0
        self.state.before_commit = _refuse_commit
        self._connection: ManagedConnection | None = None
        # What the session's transaction has joined: the outer one, or a savepoint in it.
        self._joined: Transaction | None = None
        self._has_marked_work = False
        session = sync_side(self.session)
        if factory.reaches_other_engines and type(session).get_bind is Session.get_bind:
            raise _other_engine()
        self._route = session.get_bind
        session.get_bind = self._join  # type: ignore[method-assign]
        session.join_transaction_mode = "rollback_only"
        event.listen(session, "after_commit", self._mark)
        event.listen(session, "after_transaction_end", self._drop_unmarked)

    async def commit_with(self, record: Callable[[ManagedConnection], None]) -> None:
        """Commit the session's work together with `record`, or neither if that raises."""
        await self.runner.call(self._commit_with, record)

    def _commit_with(self, record: Callable[[ManagedConnection], None]) -> None:
        def commit_outer(session: Session) -> None:
            if not session.in_nested_transaction():
                session.flush()
                connection = self._connect()
                if self._joined is None:
                    self._begin(connection)
                if not connection.is_open_on_driver():
                    connection.try_lock()
                record(connection)
                self.state.before_commit, self._joined = None, None
                connection.commit()
                self.state.before_commit = _refuse_commit

        # From the last `before_commit`, so that the app's hooks fall on their usual sides of it.
        event.listen(self.sync_session, "before_commit", commit_outer)
        self._commit(None)
        # Here, as it would take a blocking session another trip to a thread.
        self._release(drop_pending=False)

    def _join(self, *args: Any, **kwargs: Any) -> ManagedConnection:
        if self._route(*args, **kwargs) is not self._engine:
            raise _other_engine()
        connection = self._connect()
        if self._joined is None:
            self._begin(connection)
            joins_savepoint = self._has_marked_work
            self._joined = (
                connection.begin_nested() if joins_savepoint else connection.get_transaction()
            )
        return connection

    def _connect(self) -> ManagedConnection:
        if self._connection is None:
            self._connection = self._engine.connect()
        return self._connection

    def _begin(self, connection: ManagedConnection) -> None:
        if not connection.in_transaction():
            if self._has_marked_work:
                raise RuntimeError("The operation's transaction was ended behind its session.")
            connection.begin()

    def _mark(self, session: Session) -> None:
        if session.in_nested_transaction() or self._joined is None:
            return
        joined, self._joined = self._joined, None
        if self._has_marked_work:
            joined.commit()
        else:
            # On SQLite a savepoint takes the writer, which reading alone must not.
            self._has_marked_work = self._connect().has_written()

    def _drop_unmarked(self, _session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None and self._joined is not None:
            joined, self._joined = self._joined, None
            joined.close()

    def _release(self, drop_pending: bool) -> None:
        try:
            super()._release(drop_pending)
        finally:
            if self._connection is not None:
                self._connection.close()


def _refuse_commit(_connection: ManagedConnection) -> None:
    raise RuntimeError("An operation's writes commit with its result; commit only its session.")


def _other_engine() -> ConfigurationError:
    return ConfigurationError(
        "The session has `binds`, or its get_bind() chose another engine, whose writes could not "
        "commit with an operation's result. In an operation, it must use `self.bind`."
    )
