"""A keyed write beside popular libraries, each set up before `install` and after it.

Several of them patch FastAPI for good, so each case has a process of its own.
They have an environment of their own too: run `make test-neighbours`.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.neighbours import cases

either_order = pytest.mark.parametrize("order", ["before install", "after install"])


def run_alone(case, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(case, *arguments).result()


@either_order
def test_fastapi_users_logs_in_and_its_own_routes_are_keyed(order, database_url):
    run_alone(cases.fastapi_users, order, database_url)


@either_order
def test_fastapi_paginations_pages_are_served_and_counted(order, sqlite_url):
    run_alone(cases.fastapi_pagination, order, sqlite_url)


@either_order
def test_a_sqlmodel_session_writes_once(order, database_url):
    run_alone(cases.sqlmodel, order, database_url)


@either_order
def test_an_arq_job_is_queued_once_and_finds_its_row(order, sqlite_url, redis_url):
    run_alone(cases.arq, order, sqlite_url, redis_url)


@either_order
def test_sentry_hears_of_faults_and_of_nothing_else(order, sqlite_url):
    run_alone(cases.sentry, order, sqlite_url)


@either_order
def test_opentelemetry_traces_requests_replays_and_statements(order, database_url):
    run_alone(cases.opentelemetry, order, database_url)


def test_opentelemetry_may_instrument_every_app(sqlite_url):
    run_alone(cases.opentelemetry_everywhere, sqlite_url)


@either_order
def test_logfire_traces_requests_and_takes_no_replay_for_an_error(order, sqlite_url):
    run_alone(cases.logfire, order, sqlite_url)


def test_opentelemetry_may_instrument_engines_after_surefoot_is_imported(database_url):
    run_alone(cases.opentelemetry_for_every_engine, database_url)
