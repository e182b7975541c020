"""`assert_survives_retry` and `assert_survives_race`, which send one request several times."""

import inspect
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any, TypeVar

Response = TypeVar("Response")


def assert_survives_retry(send: Callable[[str], Response], count: Callable[[], int]) -> Response:
    """Send one request twice, and check that it takes effect once and is then replayed.

    Args:
        send: A blocking function that makes the request with the given `Idempotency-Key`, and
            returns the response.
        count: A function that says how often the work has been done, such as a number of rows.

    Returns:
        The first response.

    Raises:
        AssertionError: If a request fails, `count()` does not rise by exactly one, or the second
            response is not a replay of the first.
    """
    key, before = str(uuid.uuid4()), count()
    first = _succeeded(require_blocking(send(key)), "The first request")
    _check_done_once(count() - before, "One request")
    retry = send(key)
    _check_done_once(count() - before, "A request and its retry")
    _check_replay(first, retry)
    return first


def assert_survives_race(
    send: Callable[[str], Response], count: Callable[[], int], *, racers: int = 8
) -> Response:
    """Send one request from several threads at once, and check that it takes effect once.

    Each thread must get the same response, or be told that the request is still in flight.

    Args:
        send: A blocking function that makes the request with the given `Idempotency-Key`, and
            returns the response.
        count: A function that says how often the work has been done, such as a number of rows.
        racers: How many threads send the request. At least 2.

    Returns:
        The response to the request that did the work.

    Raises:
        AssertionError: If a request fails, `count()` does not rise by exactly one, or a duplicate
            gets a response that is not a replay.
    """
    if racers < 2:
        raise ValueError("A race needs at least 2 racers.")
    key, before, start = str(uuid.uuid4()), count(), Barrier(racers)

    def race(_: int) -> Response:
        start.wait()
        return require_blocking(send(key))

    with ThreadPoolExecutor(racers) as threads:
        responses = list(threads.map(race, range(racers)))
    served = [_succeeded(each, "A racer") for each in responses if not _is_in_flight(each)]
    _check_done_once(count() - before, f"{racers} requests at once")
    check(bool(served), "Every racer was told that another was in flight.")
    first, *replays = sorted(served, key=_is_replay)
    for replay in [*replays, send(key)]:
        _check_replay(first, replay)
    return first


def check(holds: bool, complaint: str) -> None:
    # This is not an `assert` statement, because `python -O` would remove that.
    if not holds:
        raise AssertionError(complaint)


def _check_done_once(times: int, what: str) -> None:
    check(times == 1, f"{what} did the work {times} times, going by count(); it must be once.")


def require_blocking(response: Response) -> Response:
    """Return what `send` has returned, unless that shows `send` to be an async function."""
    if inspect.iscoroutine(response):
        response.close()
        raise TypeError("send() must block until it has the response; use TestClient.")
    return response


def _succeeded(response: Response, who: str) -> Response:
    answer: Any = response
    check(answer.status_code < 400, f"{who} got {answer.status_code}: {answer.text[:500]}")
    return response


def _check_replay(first: Any, again: Any) -> None:
    _succeeded(again, "The repeated request")
    check(_is_replay(again), "The repeated request was not a replay. Does send() pass the key?")
    check(
        (again.status_code, again.content) == (first.status_code, first.content),
        "The replay's status or body differs from the first response's.",
    )


def _is_replay(response: Any) -> bool:
    return bool(response.headers.get("idempotent-replayed") == "true")


def _is_in_flight(response: Any) -> bool:
    return response.status_code == 409 and b"IDEMPOTENT_IN_FLIGHT" in response.content
