"""Commit hooks, through which an attempt at an idempotency key sees the commits of its work."""

from contextvars import ContextVar
from typing import Any, Protocol

from sqlalchemy import Dialect


class CommitHook(Protocol):
    """Sees commits, and may add to or refuse them. Its methods run inside SQLAlchemy's events."""

    @property
    def is_open(self) -> bool:
        """Whether the hook still applies. Tasks that inherited its context skip it once closed."""

    def is_ours(self, dialect: Dialect) -> bool:
        """Whether a connection with this dialect object belongs to one of the service's engines."""

    def watch(self, transaction: Any) -> None:
        """Take note of a `TrackedTransaction` that is about to run a statement."""

    def before_commit(self, transaction: Any) -> None:
        """Act inside a `TrackedTransaction`, just before its COMMIT. Raising refuses the commit."""

    def note_other_commit(self, is_async: bool) -> None:
        """Note a commit that `before_commit` cannot join, such as one on another engine.

        `is_async` says whether that commit's driver is async.
        """


class HookHolder:
    """A place for the hook of one request or call, which all its tasks and threads share.

    The context variable holds this object rather than the hook itself. The hook is set deep inside
    the request, and middleware, which runs in an outer context, must see it too.
    """

    hook: CommitHook | None = None

    def __enter__(self) -> None:
        self._outer = _holder.get()
        self._token = _holder.set(self)

    def __exit__(self, *_: object) -> None:
        _holder.reset(self._token)
        del self._token


_holder: ContextVar[HookHolder | None] = ContextVar("surefoot_hook", default=None)


def hook_in_context() -> CommitHook | None:
    """Return the innermost open hook of the current context, if there is one."""
    holder = _holder.get()
    while holder is not None:
        if holder.hook is not None and holder.hook.is_open:
            return holder.hook
        holder = holder._outer
    return None
