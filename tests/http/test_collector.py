"""Start-up gives waiting requests room from the cycle collector, unless the app has tuned it."""

import gc

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from surefoot import Surefoot


@pytest.mark.parametrize(("before", "after"), [(700, 20_000), (2000, 20_000), (0, 0), (999, 999)])
def test_only_the_interpreters_own_threshold_is_raised(sqlite_url, request, before, after):
    original = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*original))
    gc.set_threshold(before)
    Surefoot(sqlite_url).install(app := FastAPI())
    with TestClient(app):
        assert gc.get_threshold() == (after, *original[1:])
