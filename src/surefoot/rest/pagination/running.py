"""One blocking implementation serves both kinds of session."""

from collections.abc import Callable
from typing import Any

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session


def run_in(session: Session | AsyncSession, work: Callable[..., Any], *args: Any) -> Any:
    """The result of `work(session, *args)`, or for an async session an awaitable of it."""
    if isinstance(session, AsyncSession):
        return session.run_sync(work, *args)
    return work(session, *args)
