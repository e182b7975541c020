"""The limit on one caller's large stored responses."""

import pytest
from fastapi import Depends, FastAPI
from sqlalchemy import text

from surefoot import ApiError, ConfigurationError
from surefoot.testing import move_clock
from tests.web.shop import AUTHENTICATED, refusal


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setenv("APP_RATE_LIMIT_TIMEOUT", "20s")
    monkeypatch.setenv("APP_IDEMPOTENCY_STORAGE_LIMIT", "16KiB")


@pytest.mark.parametrize("has_rate_limits", [True, False])
def test_past_the_limit_a_large_response_is_sent_but_not_stored(
    make_surefoot, serve, database_url, caplog, has_rate_limits
):
    def start_worker():
        options = {"rate_limit_enabled": has_rate_limits, "commit_on_success": True}
        (surefoot := make_surefoot(database_url, **options)).install(app := FastAPI())

        @app.post("/reports", dependencies=AUTHENTICATED)
        async def report(size: int, session=Depends(surefoot.session)):
            runs.append(await session.scalar(text("SELECT 1")))
            return "x" * size

        return surefoot, serve(app)

    def retry_of(client, key, size=9000, caller="ana"):
        headers = {"Authorization": f"Bearer {caller}", "Idempotency-Key": key}
        first, retry = (client.post(f"/reports?size={size}", headers=headers) for _ in range(2))
        assert len(first.json()["data"]) == size
        return retry

    runs = []
    (surefoot, one), (_, other) = start_worker(), start_worker()
    assert [retry_of(one, "a").status_code, retry_of(other, "b").status_code] == [200, 200]
    assert refusal(retry_of(one, "c")) == (409, "IDEMPOTENT_RESULT_UNAVAILABLE")
    assert retry_of(one, "small", size=8000).status_code == 200
    assert retry_of(one, "c", caller="bob").status_code == 200
    with move_clock(surefoot, "24h"):
        assert retry_of(one, "d").status_code == 200
    assert len(runs) == 6
    assert caplog.text.count("has reached APP_IDEMPOTENCY_STORAGE_LIMIT") == 1


def test_blocking_code_is_held_to_the_limit_too(surefoot):
    def run(key):
        terms = {"principal": "ana", "use_case": "report", "key": key, "payload": 20_000}
        return surefoot.run_once_sync(lambda size: "x" * size, **terms)

    assert run("a") == run("a") == run("b")
    with pytest.raises(ApiError, match="IDEMPOTENT_RESULT_UNAVAILABLE"):
        run("b")


def test_a_limit_that_is_no_size_stops_start_up(make_surefoot):
    with pytest.raises(ConfigurationError, match="APP_IDEMPOTENCY_STORAGE_LIMIT"):
        make_surefoot(idempotency_storage_limit="lots")
