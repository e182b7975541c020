"""A rolling deploy, in which a server of 0.1.0 runs on beside this code."""

import httpx
import pytest

from tests.operations.checkout import REFUNDED, Checkout
from tests.operations.conftest import bearing, ending, eventually
from tests.releases.source import extract_release, why_release_cannot_run
from tests.support.server import Server

OLD_APP = """
from pathlib import Path
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from surefoot import Accepted, Caller, Surefoot

async def authenticate(token=Depends(HTTPBearer())):
    return Caller(token.credentials)

surefoot, app = Surefoot(authenticate=authenticate), FastAPI(dependencies=[Depends(authenticate)])
surefoot.install(app)

@surefoot.operation("async")
async def place(new: dict) -> None:
    Path("charge-by-the-old-release").touch()
"""


def test_an_old_worker_neither_runs_nor_ends_an_operation_in_steps(
    database_url, open_shop, tmp_path, stack
):
    if reason := why_release_cannot_run():
        pytest.skip(reason)
    (tmp_path / "old.py").write_text(OLD_APP)
    env = {"APP_DATABASE_URL": database_url, "APP_IDEMPOTENCY_LEASE": "1s"}
    old = Server("old:app", env={**env, "PYTHONPATH": extract_release(tmp_path)}, cwd=tmp_path)
    stack.enter_context(old)

    front = open_shop(database_url, make=Checkout, operations_runner=False)
    front.script("pay", "hang")
    url = front.client.start("async")
    env["SHOP_DIRECTORY"] = str(tmp_path)
    with Server("tests.operations.checkout:make_app", env=env, factory=True) as new:
        eventually(lambda: front.times("pay"))
        new.kill()
    # The old release takes it from the dead worker, and passes a cancellation on.
    eventually(lambda: front.client.look(url)["status"] == "PENDING")
    cancelled = httpx.post(f"{old.url}{url}:cancel", headers=bearing("ana"))
    assert cancelled.json()["data"]["status"] == "PENDING"

    open_shop(database_url, make=Checkout)
    assert ending(front.client.outcome(url)) == ("CANCELLED", "OPERATION_CANCELLED")
    assert httpx.get(old.url + url, headers=bearing("ana")).json()["data"] == front.client.look(url)
    assert front.books() == REFUNDED
