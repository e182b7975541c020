"""The library's logger, and the request id on every log record."""

import logging
from contextvars import ContextVar
from typing import Any

from surefoot.core.errors import ApiError, ErrorCode, Outage

logger = logging.getLogger("surefoot")
request_id: ContextVar[str] = ContextVar("surefoot_request_id", default="-")


def log_unhandled(exception: BaseException, doing: str) -> None:
    """Log an unhandled exception, once for each request. `doing` names the work that raised it.

    The exception is re-raised so that error trackers see it, and so reaches this function again
    from each outer layer.
    """
    current = request_id.get()
    # One exception object may be raised in many requests, by a shared future for instance.
    if current == "-" or getattr(exception, "surefoot_logged", None) != current:
        logger.error("Unhandled exception in %s [%s]", doing, current, exc_info=exception)
        vars(exception)["surefoot_logged"] = current


def log_refusal(error: ApiError, entry: ErrorCode | None, doing: str) -> None:
    """Log an `ApiError` at the level of its registry entry, with a pointer to its runbook."""
    if entry is not None and logger.isEnabledFor(entry.log_level):
        cause = f" ({error.cause})" if isinstance(error, Outage) else ""
        runbook = f" See {entry.runbook}" if entry.runbook else ""
        logger.log(entry.log_level, "%s: %s%s.%s", doing, entry.code, cause, runbook)


def install_logging() -> None:
    """Give every record an `x_request_id`. Calling it again changes nothing."""
    make_record = logging.getLogRecordFactory()
    if hasattr(make_record("", 0, "", 0, "", (), None), "x_request_id"):
        return

    def make_stamped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        # The name is not `request_id`, because an app may pass that in `extra=`, and logging raises
        # if `extra=` repeats one of the record's attributes.
        record.x_request_id = request_id.get()
        return record

    logging.setLogRecordFactory(make_stamped_record)
