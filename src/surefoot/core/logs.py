"""The library's logger, and the request id on every log record."""

import logging
from contextvars import ContextVar
from typing import Any

from surefoot.core.errors import ApiError, ErrorCode, Outage

logger = logging.getLogger("surefoot")
request_id: ContextVar[str] = ContextVar("surefoot_request_id", default="-")


def log_unhandled(exception: BaseException, doing: str) -> None:
    """It is raised on for error trackers, so each outer layer would log it again."""
    current = request_id.get()
    # One exception object may be raised in many requests, by a shared future for instance.
    if current == "-" or getattr(exception, "surefoot_logged", None) != current:
        logger.error("Unhandled exception in %s [%s]", doing, current, exc_info=exception)
        vars(exception)["surefoot_logged"] = current


def log_refusal(error: ApiError, entry: ErrorCode | None, doing: str) -> None:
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
        # Not `request_id`: logging raises when an app's `extra=` repeats an attribute.
        record.x_request_id = request_id.get()
        return record

    logging.setLogRecordFactory(make_stamped_record)
