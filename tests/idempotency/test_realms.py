"""Customer 7 is not admin 7, also where the app names a caller in a call of its own."""

from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from fastapi.security import APIKeyHeader
from fastapi.testclient import TestClient

from surefoot import Caller, OperationContext, Surefoot, policy
from surefoot.testing import run_until_idle

CUSTOMER, ADMIN = {"X-Customer": "7"}, {"X-Admin": "7"}


def customer(id: Annotated[str, Depends(APIKeyHeader(name="X-Customer", auto_error=False))]):
    return id and Caller(id)


def admin(id: Annotated[str, Depends(APIKeyHeader(name="X-Admin", auto_error=False))]):
    return id and Caller(id)


def either(first=Depends(customer), second=Depends(admin)):
    return first or second


Me = Annotated[Caller, Depends(either)]


@pytest.fixture
def app(sqlite_url):
    app = FastAPI(dependencies=[Depends(customer), Depends(admin)])
    app.surefoot = Surefoot(sqlite_url, authenticate={"customer": customer, "admin": admin})
    app.surefoot.install(app)
    yield app
    app.surefoot.close()


def data(client, path, who, **headers):
    response = client.post(path, headers=who | headers)
    assert response.status_code == 200, response.text
    return response.json()["data"]


@pytest.mark.parametrize("through", ["a session", "run_once", "an operation"])
def test_an_operation_that_is_started_for_the_admin_is_the_admins(app, through):
    surefoot = app.surefoot

    @surefoot.operation("report")
    def report() -> None:
        pass

    def start(caller, session) -> str:
        return report.start_sync(session, caller=caller).status_url

    def start_apart(caller):
        with surefoot.open_sync_session() as session:
            return start(caller, session)

    @surefoot.operation("starter")
    def starter(context: OperationContext) -> str:
        return start_apart(context.caller)

    @app.post("/v1/reports")
    def create(me: Me, session=Depends(surefoot.sync_session)) -> str:
        if through == "run_once":
            return surefoot.run_once_sync(start, principal="p", use_case="u", key="k", payload=me)
        return start_apart(me) if through == "a session" else starter.start_sync(session).status_url

    @app.post("/v1/lists")
    async def count(me: Me, realm: str = "") -> int:
        return len(await surefoot.operations.list(name="report", caller=me, realm=realm))

    with TestClient(app) as client:
        url = data(client, "/v1/reports", ADMIN)
        run_until_idle(surefoot)
        if through == "an operation":
            url = client.get(url, headers=ADMIN).json()["data"]["result"]
        assert [client.get(url, headers=who).status_code for who in (ADMIN, CUSTOMER)] == [200, 404]
        assert [data(client, "/v1/lists", who) for who in (ADMIN, CUSTOMER)] == [1, 0]
        assert data(client, "/v1/lists?realm=customer", ADMIN) == 0
        assert data(client, "/v1/lists?realm=admin", CUSTOMER) == 1


@pytest.mark.parametrize("order", [(ADMIN, CUSTOMER), (CUSTOMER, ADMIN)], ids=str)
def test_run_once_never_gives_one_the_result_of_the_other(app, order):
    results = iter(["the first's", "the second's"])

    @app.post("/v1/messages")
    def take(me: Me):
        terms = {"principal": me, "use_case": "u", "key": "k", "payload": 1}
        return app.surefoot.run_once_sync(lambda _: next(results), **terms)

    first, second = order
    with TestClient(app) as client:
        assert [data(client, "/v1/messages", first) for _ in range(2)] == ["the first's"] * 2
        refusal = client.post("/v1/messages", headers=second).json()["error"]
        assert refusal["code"] == "IDEMPOTENT_REQUEST_MISMATCH"


def test_each_has_counts_and_keys_of_their_own(app):
    surefoot = app.surefoot

    @app.post("/v1/texts", dependencies=[policy(limits="9/month", shared="texts")])
    def send(me: Me) -> bool:
        return surefoot.hit_sync(me, "sms", "1/month").allowed

    @app.post("/v1/facts")
    async def facts(me: Me) -> list[int]:
        texts, sms = [await surefoot.usage(me, name=name) for name in ("texts", "sms")]
        return [texts[0].used, sms[0].used, len(await surefoot.keys.find("k", me))]

    with TestClient(app) as client:
        assert data(client, "/v1/texts", ADMIN, **{"Idempotency-Key": "k"})
        assert [data(client, "/v1/texts", who) for who in (ADMIN, CUSTOMER)] == [False, True]
        assert data(client, "/v1/facts", ADMIN) == [2, 1, 1]
        assert data(client, "/v1/facts", CUSTOMER) == [1, 1, 0]
    assert surefoot.usage_sync("7", name="texts")[0].used == 1


def test_a_caller_that_the_app_builds_is_a_customer_even_in_the_admins_request(app):
    @app.post("/v1/texts")
    def send(me: Me) -> bool:
        return app.surefoot.hit_sync(me, "sms", "1/month").allowed

    @app.post("/v1/resets")
    async def reset() -> None:
        await app.surefoot.reset_usage(Caller("7"))

    with TestClient(app) as client:
        assert [data(client, "/v1/texts", who) for who in (ADMIN, CUSTOMER)] == [True, True]
        data(client, "/v1/resets", ADMIN)
        assert [data(client, "/v1/texts", who) for who in (ADMIN, CUSTOMER)] == [False, True]
