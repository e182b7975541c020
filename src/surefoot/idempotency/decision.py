"""The rules for a key: what to do with a request, and whether an attempt's end frees the key."""

from enum import Enum, auto
from typing import NamedTuple

from sqlalchemy.exc import IntegrityError

from surefoot.core.endings import Ending
from surefoot.core.errors import Outage
from surefoot.db.faults import explain
from surefoot.idempotency.claims import Claim
from surefoot.idempotency.keys import ScopedKey
from surefoot.idempotency.records import Record, State


class Rerun(Enum):
    """How safe it is to run work again that has committed nothing."""

    # The work may act outside the database, for example by charging a card.
    UNSAFE = auto()
    # The work takes the library's session, and is assumed to act only in the database.
    TRANSACTIONAL = auto()
    # The app has declared `rerun_safe=True` or `outside_effects=False`.
    SAFE = auto()

    @classmethod
    def of(
        cls, takes_session: bool, outside_effects: bool | None, rerun_safe: bool | None
    ) -> "Rerun":
        if rerun_safe or outside_effects is False:
            return cls.SAFE
        return cls.TRANSACTIONAL if takes_session and not outside_effects else cls.UNSAFE


# The endings after which a retry runs the work again, provided that nothing was committed.
FREED_BY = {
    Rerun.UNSAFE: {Ending.REFUSAL},
    Rerun.TRANSACTIONAL: {Ending.REFUSAL, Ending.OUTAGE, Ending.DEATH},
    Rerun.SAFE: {Ending.REFUSAL, Ending.OUTAGE, Ending.DEATH, Ending.FAULT},
}


def frees_key(ending: Ending, rerun: Rerun, committed: bool) -> bool:
    """Whether a retry may run the work again after this attempt."""
    return not committed and ending in FREED_BY[rerun]


def ending_of(status: int, error: BaseException | None, outside_effects: bool) -> Ending:
    """Classify how the work ended, from its response's status and its exception, if it raised."""
    if isinstance(error, IntegrityError):
        return Ending.FAULT if outside_effects else Ending.REFUSAL
    ending = Ending.of(status, error, outside_effects=outside_effects)
    if error is None or (ending is Ending.REFUSAL and getattr(error, "nothing_happened", False)):
        return ending
    if isinstance(explain(error), Outage):
        return Ending.OUTAGE
    # An exception handler of the app's may answer any exception with a 200. That is still a fault,
    # unless the exception itself has that status, as a raised redirect does.
    is_raised_status = getattr(error, "status_code", None) == status
    return Ending.FAULT if ending is Ending.SUCCESS and not is_raised_status else ending


class KeyedRequest(NamedTuple):
    """A request or a call of `run_once`, reduced to what its key's handling needs."""

    key: ScopedKey
    # Fingerprints of the request. The first is stored. Any others are what earlier releases stored
    # for the same request, and match too.
    hashes: tuple[bytes, ...]
    ttl: float
    rerun: Rerun


class Decision(Enum):
    """What to do with a request whose key is already claimed."""

    # Delete the old claim and record, and run the work.
    RUN = auto()
    REPLAY = auto()
    WAIT = auto()
    MISMATCH = auto()
    UNKNOWN = auto()


def as_claim(record: Record) -> Claim:
    """Return the claim that a record implies. The real claim may have been deleted by now."""
    committed, age = record.state == State.DONE, None if record.has_answer else record.age
    head = record.request_hash, record.owner or "", record.expires_in
    return Claim(*head, may_rerun=False, committed=committed, age=age)


def decide(claim: Claim, has_answer: bool, is_running: bool, request: KeyedRequest) -> Decision:
    """Decide what to do with a request whose key another attempt has claimed."""
    if is_running:
        return Decision.WAIT
    if claim.expires_in <= 0 or claim.may_rerun:
        return Decision.RUN
    if claim.request_hash not in request.hashes:
        return Decision.MISMATCH
    if has_answer:
        return Decision.REPLAY
    # The route may have been declared safe since that attempt died.
    is_safe = request.rerun is Rerun.SAFE and not claim.committed
    return Decision.RUN if is_safe else Decision.UNKNOWN
