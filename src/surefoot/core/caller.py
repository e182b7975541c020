"""The identity of whoever makes a request."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

_TEXT = (str, type(None))


@dataclass(frozen=True)
class Caller:
    """An authenticated caller, to whom idempotency keys, rate limits and operations belong.

    `tenant`, `kind` and `id` together identify the caller. Subclass it to carry more through a
    request, such as a plan. An operation stores only the four fields below.

    Args:
        id: The caller's stable id, such as a user's. Never use a token, which changes.
        tenant: The tenant that the caller belongs to, in a service that has several.
        kind: What sort of caller this is, such as `"user"` or `"api_key"`.
        org: The organisation of an `"api_key"` caller. All its API keys share one rate limit.

    Raises:
        ValueError: If `id` is empty or not a string, or `tenant` or `org` is not a string.
    """

    id: str
    tenant: str | None = None
    kind: str = "user"
    org: str | None = None

    def __post_init__(self) -> None:
        # With an empty id, unrelated callers would share idempotency keys and see each other's
        # responses.
        if not isinstance(self.id, str) or not self.id:
            raise ValueError("A Caller's id must be a string that is not empty.")
        if not (isinstance(self.tenant, _TEXT) and isinstance(self.org, _TEXT)):
            raise ValueError("A Caller's tenant and org must each be a string or None.")


class Identified(Protocol):
    """Work that has a caller: a request, or an operation."""

    @property
    def caller(self) -> Caller | None: ...

    @property
    def realm(self) -> str: ...


# The request or operation that is running.
current_work: ContextVar[Identified | None] = ContextVar("surefoot_work", default=None)


def realm_of(principal: Caller | str | None) -> str:
    """Return the realm of a caller whom the app names, as in `surefoot.usage(caller)`.

    A realm keeps the callers of two authenticators apart, so that customer 7 is not admin 7. The
    object that the running request or operation was given keeps its realm. Any other is in the
    first, even if it is equal, because admin 7 may well be acting for customer 7.
    """
    work = current_work.get()
    return work.realm if work is not None and work.caller is principal else ""
