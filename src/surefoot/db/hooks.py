"""Holding back a session's `after_commit` listeners."""

from typing import Any

from surefoot.db.connection import TransactionState


class DeferredHooks:
    """Stands in for a session's `after_commit` listeners until the real COMMIT."""

    def __init__(self, session: Any, state: TransactionState) -> None:
        self._session, self._state = session, state
        self._listeners = session.dispatch.after_commit
        session.dispatch.after_commit = self

    def __call__(self, session: Any) -> None:
        if not session.in_nested_transaction():
            self._state.committed = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)

    def for_modify(self, dispatch: Any) -> Any:
        """SQLAlchemy asks for this before it adds a listener to one session."""
        self.restore()
        self._listeners = self._listeners.for_modify(dispatch)
        dispatch.after_commit = self
        return self._listeners

    def restore(self) -> None:
        self._session.dispatch.after_commit = self._listeners

    def fire(self) -> None:
        self._listeners(self._session)
