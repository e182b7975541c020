"""The 202 of a request that starts an operation."""

from pydantic import ValidationError

from surefoot.http.answers import Answer
from surefoot.operations.states import RETRY_AFTER, Accepted


def announce(started: tuple[str, ...], answer: Answer) -> None:
    """A handler that starts one on the side, and returns something else, keeps its own status."""
    try:
        accepted = Accepted.model_validate_json(answer.body or b"")
    except ValidationError:
        return
    if accepted.operation_id in started:
        answer.status = 202
        answer.headers = [
            *answer.without(b"location", b"retry-after"),
            (b"location", accepted.status_url.encode()),
            (b"retry-after", RETRY_AFTER.encode()),
        ]
