"""What a database's exception means to a client."""

from sqlalchemy import exc
from sqlalchemy.orm.exc import StaleDataError

from surefoot.core.errors import ApiError, Outage

_CONFLICTS = (
    *("23505", "23503", "23001", "23P01"),
    *("SQLITE_CONSTRAINT_UNIQUE", "SQLITE_CONSTRAINT_PRIMARYKEY", "SQLITE_CONSTRAINT_FOREIGNKEY"),
)
# Connections, deadlocks and serialization, resources, lock time-outs, shutdowns and time-outs.
_UNAVAILABLE = (
    *("08", "40", "53", "55P03", "57", "25P03", "25006"),
    *("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN"),
)
# A NUL in text, a number out of range, text too long for its column.
_UNSTORABLE = ("22000", "22001", "22003", "22008", "22021", "22P05")


def error_state(error: BaseException) -> str:
    """PostgreSQL's SQLSTATE or SQLite's error name, whichever driver raised it."""
    cause = getattr(error, "orig", None) or error
    names = ("sqlstate", "pgcode", "sqlite_errorname")
    return next((str(state) for name in names if (state := getattr(cause, name, None))), "")


def is_read_only(error: BaseException) -> bool:
    return error_state(error) == "25006"


def is_aborted(error: BaseException) -> bool:
    """Whether an earlier statement failed, so that COMMIT would quietly roll back."""
    return error_state(error) == "25P02"


def lost_a_race(error: BaseException) -> bool:
    """Whether another transaction came first, at an isolation level above READ COMMITTED."""
    return error_state(error) == "40001"


def explain(error: BaseException) -> ApiError | None:
    """None where the exception is a fault in the program."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, exc.StatementError) and isinstance(error.orig, ApiError):
        return error.orig
    if isinstance(error, StaleDataError):
        return ApiError("CONFLICT", "Another request changed the resource first; read it again.")
    if isinstance(error, exc.PendingRollbackError) and error.__context__:
        return explain(error.__context__)
    state = error_state(error)
    if state.startswith(_CONFLICTS):
        return ApiError("CONFLICT", "A value is taken already, or refers to something missing.")
    if _is_unstorable(error, state):
        return ApiError("VALIDATION_FAILED", "A value is out of range or holds a NUL character.")
    if state.startswith(_UNAVAILABLE) or _is_unreachable(error, state):
        return Outage(f"the database failed with {type(error).__name__} {state}".rstrip())
    return None


def _is_unstorable(error: BaseException, state: str) -> bool:
    if isinstance(error, OverflowError):
        return "SQLite INTEGER" in str(error)
    return state in _UNSTORABLE or (isinstance(error, exc.DataError) and not state)


def _is_unreachable(error: BaseException, state: str) -> bool:
    # A server's last words, arriving out of turn, are an internal error to either driver.
    if isinstance(error, exc.DBAPIError):
        return error.connection_invalidated or (
            isinstance(error, exc.OperationalError | exc.InternalError) and not state
        )
    if isinstance(error, OSError) or type(error).__name__ == "InternalClientError":
        return _raised_in_driver(error)
    return isinstance(error, exc.TimeoutError)


def _raised_in_driver(error: BaseException) -> bool:
    # asyncpg lets a refused connection through as a bare OSError, as any other client might.
    traceback = error.__traceback__
    while traceback is not None:
        if traceback.tb_frame.f_globals.get("__name__", "").startswith("asyncpg."):
            return True
        traceback = traceback.tb_next
    return False
