"""The ledger's database and servers, as the tests of this folder see them."""

import os
import ssl
import time

import httpx
from sqlalchemy import NullPool, create_engine

from tests.faults.ledger import TABLES
from tests.support.server import Server

HANDLERS = ("async", "sync")
# Far above every bound that is tested, so that only a hang reaches it.
HANG = 40
# Loading the system's certificates would cost more than each request.
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def execute(url, *statements):
    """Give the rows of the last statement, on a connection that owes nothing to the library."""
    url = url.replace("postgresql://", "postgresql+psycopg://")
    with create_engine(url, poolclass=NullPool).begin() as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def create_ledger(url):
    execute(url, *TABLES)
    return url


def entries(url, prefix=""):
    names = [name for (name,) in execute(url, "SELECT name FROM entries")]
    assert execute(url, "SELECT entries FROM total") == [(len(names),)]
    return sorted(name for name in names if name.startswith(prefix))


def serve(url, **settings):
    settings = {"database_url": url, "rate_limit": "100000/minute", **settings}
    env = {f"APP_{name.upper()}": str(value) for name, value in settings.items()}
    return Server("tests.faults.ledger:app", env=env)


def enter(server, handler, name, *, keyed=True, **stalls):
    headers = {f"X-{stall}": str(value) for stall, value in stalls.items()}
    headers |= {"Idempotency-Key": name} if keyed else {}
    url = f"{server.url}/v1/{handler}/{name}"
    return httpx.post(url, headers=headers, timeout=HANG, trust_env=False, verify=_NO_TLS)


def enter_until_done(server, handler, name, *, keyed=True):
    deadline = time.monotonic() + HANG
    while (response := enter(server, handler, name, keyed=keyed)).status_code != 201:
        assert response.json()["error"]["code"] in (
            "IDEMPOTENT_IN_FLIGHT",
            "DEPENDENCY_UNAVAILABLE",
        )
        assert time.monotonic() < deadline, f"still {response.text}"
        time.sleep(0.05)
    return response


def assert_told_to_retry(response):
    assert response.status_code == 503, response.text
    assert response.json()["error"]["code"] == "DEPENDENCY_UNAVAILABLE"
    assert response.json()["error"]["retryable"] is True
    assert int(response.headers["Retry-After"]) >= 1


def is_frozen(server):
    return os.waitid(os.P_PID, server.pid, os.WSTOPPED | os.WNOHANG) is not None
