"""Schedules, delayed starts and unique starts."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from fastapi import FastAPI

from surefoot import Caller, ConfigurationError, OperationContext, Surefoot
from surefoot.testing import move_clock, run_until_idle
from tests.operations.checkout import Checkout, NewOrder
from tests.operations.conftest import Client, id_of, idle, own_rows

BERLIN = ZoneInfo("Europe/Berlin")


class Fleet:
    """Workers that share a database and a clock, and note each time that fires."""

    def __init__(self, url, stack, start):
        self.fired, self._url, self._stack = [], url, stack
        self._skew_ms = round((start.timestamp() - time.time()) * 1000)
        self.workers = []

    def start(self, line, count=4):
        for _ in range(count):
            self.workers.append(worker := Surefoot(self._url))
            self._stack.callback(worker.close)
            worker._service.clock.skew_ms = self._skew_ms

            @worker.operation("report", schedule=line, timezone="Europe/Berlin")
            def report(due: datetime) -> None:
                self.fired.append(f"{due:%d %H:%M %Z}")

        self.run()

    def stop(self):
        while self.workers:
            self.workers.pop().close()

    def run(self, minutes=0, step=30):
        for moved in [0] if not minutes else [step] * (minutes // step):
            self._skew_ms += moved * 60_000
            for worker in self.workers:
                move_clock(worker, f"{moved}m")
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(run_until_idle, self.workers))


@pytest.fixture
def fleet(database_url, stack):
    return lambda *start: Fleet(database_url, stack, datetime(*start, tzinfo=BERLIN))


@pytest.mark.parametrize(
    ("line", "day", "fired"),
    [
        ("30 2 * * *", (3, 29), ["29 03:00 CEST"]),
        ("30 2 * * *", (10, 25), ["25 02:30 CEST"]),
        ("30 * * * *", (3, 29), ["29 01:30 CET", "29 03:30 CEST", "29 04:30 CEST"]),
        ("30 * * * *", (10, 25), ["25 01:30 CEST", "25 02:30 CEST", "25 02:30 CET"]),
    ],
    ids=["daily, spring", "daily, autumn", "hourly, spring", "hourly, autumn"],
)
def test_four_workers_fire_each_time_once_across_a_change_of_the_clocks(fleet, line, day, fired):
    workers = fleet(2026, *day, 1, 10)
    workers.start(line)
    workers.run(120)
    # In autumn, this restart falls in the repeated hour.
    workers.stop()
    workers.start(line)
    workers.run(60)
    assert workers.fired == fired


def test_after_an_outage_only_the_latest_missed_time_fires(fleet):
    workers = fleet(2026, 6, 1, 12, 10)
    workers.start("0 * * * *")
    assert workers.fired == []
    workers.run(60)
    workers.stop()
    workers.run(3 * 24 * 60)
    workers.start("0 * * * *")
    workers.run(60)
    assert workers.fired == ["01 13:00 CEST", "04 13:00 CEST", "04 14:00 CEST"]


def test_a_changed_line_begins_with_its_next_time(fleet):
    workers = fleet(2026, 6, 1, 2, 10)
    workers.start("0 3 * * *", count=1)
    workers.run(600, step=300)
    workers.stop()
    workers.start("0 5,13 * * *", count=1)
    workers.run(60)
    assert workers.fired == ["01 03:00 CEST", "01 13:00 CEST"]


def test_a_schedule_never_runs_beside_its_last_run(checkout, flow):
    began = []

    async def slow(due: datetime, context) -> None:
        await context.step(began.append, due)
        await context.sleep("150s")

    checkout.surefoot.operation("slow", schedule="* * * * *")(flow(slow))
    run_until_idle(checkout.surefoot, "10m")
    runs = checkout.surefoot.operations.list_sync(name="slow")[::-1]
    assert len(runs) == len(began) == len(set(began)) == 4
    assert all(one.ended_at <= next.created_at for one, next in zip(runs, runs[1:], strict=False))  # noqa: RUF007
    assert {(due.second, due.tzinfo) for due in began} == {(0, UTC)}


def test_no_http_caller_sees_a_scheduled_operation(sqlite_url, stack):
    surefoot, app = Surefoot(sqlite_url), FastAPI()
    surefoot.install(app)
    surefoot.operation("tick", schedule="0 3 * * *")(lambda: "tock")
    stack.callback(surefoot.close)
    with Client(app) as client:
        run_until_idle(surefoot, "1d")
        (run,) = surefoot.operations.list_sync()
        assert (run.result, run.caller) == ("tock", None)
        assert client.get(f"/v1/operations/{run.id}").status_code == 404
        (schedule,) = surefoot.operations.overview_sync().schedules
    assert schedule.next_time.date() > run.created_at.date()
    assert (schedule.name, schedule.line, schedule.next_time.hour) == ("tick", "0 3 * * *", 3)


def takes_an_order(new: NewOrder) -> None: ...


@pytest.mark.parametrize(
    ("function", "options", "complaint"),
    [
        (print, {"schedule": "61 * * * *"}, r"schedule of job is '61 \* \* \* \*'; bad minute"),
        (print, {"schedule": "@daily"}, "five fields"),
        (print, {"schedule": "0 0 30 2 *"}, "day-of-month"),
        (print, {"schedule": "0 3 * * *", "timezone": "Europe/Berln"}, "'Europe/Berln'"),
        (print, {"timezone": "UTC"}, "no schedule"),
        (takes_an_order, {"schedule": "0 3 * * *"}, "datetime"),
    ],
)
def test_a_wrong_schedule_stops_start_up_by_name(function, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Surefoot().operation("job", **options)((lambda: None) if function is print else function)


def start(shop, caller="ana", name="async", **options):
    with shop.surefoot.open_sync_session() as session:
        operation = shop.operations[name]
        return operation.start_sync(
            session, NewOrder(), caller=Caller(caller), **options
        ).status_url


def test_at_delays_the_start_until_that_time(checkout):
    url = start(checkout, at=datetime.now(BERLIN) + timedelta(minutes=2))
    assert idle(checkout, url, "1m")["status"] == "PENDING"
    assert idle(checkout, url, "2h")["status"] == "SUCCEEDED"
    assert (
        idle(checkout, start(checkout, at=datetime(2020, 1, 1, tzinfo=UTC)))["status"]
        == "SUCCEEDED"
    )


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"at": datetime(2030, 1, 1)}, "naive"),
        ({"at": datetime(2030, 1, 1, tzinfo=UTC), "after": "1h"}, "not both"),
        ({"unique": 7}, "must be a string"),
    ],
)
def test_a_bad_start_stores_nothing(small, options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        start(small, **options)
    assert own_rows(small, "operations") == []


def test_twenty_racers_on_one_unique_value_get_one_operation(database_url, open_shop):
    shops = [open_shop(database_url, make=Checkout, database_pool_size=10) for _ in range(2)]
    line = threading.Barrier(20)

    def race(number):
        line.wait()
        return start(shops[number % 2], unique="order:7", after="1h")

    with ThreadPoolExecutor(20) as threads:
        assert len(set(threads.map(race, range(20)))) == 1
    assert len(own_rows(shops[0], "operations")) == 1


def test_a_unique_value_belongs_to_one_name_and_caller_until_the_operation_ends(checkout):
    first = start(checkout, unique="a", after="1h")
    others = [{"caller": "ben"}, {"name": "sync"}, {"unique": "b"}]
    assert first not in [start(checkout, **{"unique": "a", **other}) for other in others]
    assert start(checkout, unique="a") == first
    idle(checkout, first, "1h")
    assert start(checkout, unique="a") != first


def test_an_operation_that_waits_for_an_operator_keeps_its_unique_value(small):
    @small.surefoot.operation("mail")
    def mail(_new: NewOrder, context: OperationContext) -> None:
        context.step_sync(small.at, "mail")

    small.operations["mail"] = mail
    small.script("mail", "break")
    idle(small, first := start(small, name="mail", unique="a"))
    assert start(small, name="mail", unique="a") == first
    small.surefoot.operations.close_sync(id_of(first))
    assert start(small, name="mail", unique="a") != first
