"""Classifying database exceptions, and turning them into the errors that a client is sent."""

from traceback import walk_tb

from sqlalchemy import exc
from sqlalchemy.orm.exc import StaleDataError

from surefoot.core.errors import ApiError, Outage

# The codes in these tables are PostgreSQL's SQLSTATEs and SQLite's error names. The first has
# unique, foreign-key and exclusion violations.
_CONFLICTS = (
    *("23505", "23503", "23001", "23P01"),
    *("SQLITE_CONSTRAINT_UNIQUE", "SQLITE_CONSTRAINT_PRIMARYKEY", "SQLITE_CONSTRAINT_FOREIGNKEY"),
    "SQLITE_CONSTRAINT_ROWID",
)
# Prefixes of the codes that mean "try again later": a lost connection, a deadlock or serialization
# failure, exhausted resources, a time-out, a shutdown, a disk error, or a read-only server.
_UNAVAILABLE = (
    *("08", "40", "53", "55P03", "57", "58030", "25P03", "25P04", "25006"),
    *("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN"),
    *("SQLITE_READONLY", "SQLITE_NOMEM", "SQLITE_PROTOCOL"),
)
# Values that cannot be stored: a NUL in text, a number out of range, or text that is too long for
# its column or for an index.
_UNSTORABLE = ("22000", "22001", "22003", "22008", "22021", "22P05", "54000", "SQLITE_TOOBIG")
# Some codes have two meanings, which only the message tells apart. This maps a code and a part of
# its message to the code that it should be treated as.
_AMBIGUOUS_STATES = {
    # SQLite reports ON DELETE RESTRICT with the same code as an app's own trigger.
    ("SQLITE_CONSTRAINT_TRIGGER", "FOREIGN KEY constraint failed"): "SQLITE_CONSTRAINT_FOREIGNKEY",
    # The server takes no writes until it is vacuumed.
    ("54000", "database is not accepting commands"): "53000",
}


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


def is_forbidden(error: BaseException) -> bool:
    return error_state(error) == "42501"


def is_missing_table(error: BaseException) -> bool:
    state, message = error_state(error), str(getattr(error, "orig", error))
    # SQLite has one error name for every fault in a statement.
    return state in ("42P01", "3F000") or (state == "SQLITE_ERROR" and "no such table" in message)


def lost_a_race(error: BaseException) -> bool:
    """Whether this is a serialization failure, which only happens above READ COMMITTED."""
    return error_state(error) == "40001"


def explain(error: BaseException) -> ApiError | None:
    """Return the `ApiError` that an exception stands for, or None if it is a bug in the program."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, exc.StatementError) and isinstance(error.orig, ApiError):
        return error.orig
    if isinstance(error, StaleDataError):
        return ApiError("CONFLICT", "Another request changed the resource first; read it again.")
    if isinstance(error, exc.PendingRollbackError) and error.__context__:
        return explain(error.__context__)
    state = _unambiguous_state(error)
    if state.startswith(_CONFLICTS):
        return ApiError("CONFLICT", "A value is taken already, or refers to something missing.")
    if _is_unstorable(error, state):
        return ApiError("VALIDATION_FAILED", "A value is too large, out of range or holds a NUL.")
    if state.startswith(_UNAVAILABLE) or _is_unreachable(error, state):
        return Outage(f"the database failed with {type(error).__name__} {state}".rstrip())
    return None


def _unambiguous_state(error: BaseException) -> str:
    state = error_state(error)
    for (shared, words), meant in _AMBIGUOUS_STATES.items():
        if state == shared and words in str(getattr(error, "orig", error)):
            return meant
    return state


def _is_unstorable(error: BaseException, state: str) -> bool:
    if isinstance(error, OverflowError):
        return "SQLite INTEGER" in str(error)
    return state in _UNSTORABLE or (isinstance(error, exc.DataError) and not state)


def _is_unreachable(error: BaseException, state: str) -> bool:
    # Any failure to connect is an outage, whatever code the server gave. With psycopg such an error
    # has no code, and the next test catches it.
    if ("asyncpg.connection", "connect") in _traceback_functions(error):
        return True
    # When the server sends an error unasked, as it does at shutdown, psycopg raises `InternalError`
    # and asyncpg raises `InternalClientError`.
    if isinstance(error, exc.DBAPIError):
        return error.connection_invalidated or (
            isinstance(error, exc.OperationalError | exc.InternalError) and not state
        )
    if isinstance(error, OSError) or type(error).__name__ == "InternalClientError":
        # asyncpg reports a broken connection as a bare OSError. So might any other library that the
        # handler uses, and only the traceback tells them apart.
        return any(module.startswith("asyncpg.") for module, _ in _traceback_functions(error))
    return isinstance(error, exc.TimeoutError)


def _traceback_functions(error: BaseException) -> set[tuple[str, str]]:
    """The (module, function) pairs in the traceback of an error, and of the driver error in it."""
    wrapped = error.orig if isinstance(error, exc.DBAPIError) else None
    return {
        (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        for each in filter(None, (error, wrapped, wrapped and wrapped.__cause__))
        for frame, _ in walk_tb(each.__traceback__)
    }
