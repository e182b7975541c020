"""Authentication, guards and overrides, as apps really write them."""

from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Security
from fastapi.security import SecurityScopes
from fastapi.testclient import TestClient
from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from surefoot import Caller
from tests.idempotency.conftest import anywhere, without_pooler
from tests.idempotency.shop import (
    Order,
    Shop,
    User,
    code,
    create,
    current_user,
    empty,
    fail,
    headers,
    replayed,
)

pytestmark = pytest.mark.anyio


@anywhere
@pytest.mark.parametrize("where", ["route", "router", "app", "parameter", "nested parameter"])
async def test_a_caller_who_lost_access_gets_no_replay(shop, where):
    admins, made = {"ana"}, Depends(shop.using_session(create))

    def require_admin(user: User):
        if user.id not in admins:
            raise HTTPException(403)

    def repository(_=Depends(require_admin), made=made):
        return made

    guard, router = Depends(require_admin), APIRouter()
    parameter = {"parameter": guard, "nested parameter": Depends(repository)}.get(where, made)

    def handler(made=made, _=parameter):
        return made

    shop.app.router.dependencies = [guard] * (where == "app")
    router.post("/orders", dependencies=[guard] * (where == "route"))(handler)
    shop.app.include_router(router, dependencies=[guard] * (where == "router"))
    await shop.post()
    assert replayed(await shop.post())
    admins.clear()
    assert code(await shop.post()) == (403, "FORBIDDEN")
    assert shop.titles() == ["a"]


@anywhere
async def test_a_guard_whose_parameter_is_missing_lets_no_replay_through(shop):
    def guard(x_api_key: Annotated[str, Header()]):
        pass

    shop.route(create, Depends(guard))
    await shop.post(headers={"x-api-key": "1"})
    assert code(await shop.post()) == (400, "VALIDATION_FAILED")
    assert replayed(await shop.post(headers={"x-api-key": "2"}))


@without_pooler
async def test_state_that_the_first_call_changed_cannot_spoil_its_replay(shop):
    class New(BaseModel):
        title: str

    def refuse_a_second(session):
        if session.scalar(select(Order.id)):
            raise HTTPException(409)

    async def handler(new: New, _=Depends(shop.using_session(refuse_a_second))):
        shop.runs += 1

    async def with_write(_=Depends(handler), made=Depends(shop.using_session(create))):
        return made

    shop.add(with_write)
    assert (await shop.post(json={"title": "a"})).status_code == 201
    assert replayed(await shop.post(json={"title": "a"}))
    assert code(await shop.post(json={})) == (422, "IDEMPOTENT_REQUEST_MISMATCH")


@without_pooler
@pytest.mark.parametrize("leased", [False, True], ids=["session", "lease"])
async def test_a_request_that_fails_validation_uses_up_no_key(shop, leased):
    async def own(n: int, user: User):
        return n

    async def with_session(n: int, session=Depends(shop.session)):
        return n

    shop.add(own if leased else with_session)
    assert code(await shop.post(path="/orders?n=x")) == (400, "VALIDATION_FAILED")
    assert (await shop.post(path="/orders?n=1")).status_code == 201


@anywhere
async def test_two_ways_to_authenticate_never_share_a_principal(open_shop):
    def customer(x_customer: Annotated[str | None, Header()] = None):
        return x_customer

    def admin(x_admin: Annotated[str | None, Header()] = None):
        return x_admin

    before = await open_shop(authenticate=customer, identify=lambda id: Caller(id))
    after = await open_shop(authenticate=[customer, admin], identify=lambda id: Caller(id))
    for shop, ways in (before, [customer]), (after, [customer, admin]):
        shop.route(create, *map(Depends, ways))
    await before.post(headers={"x-customer": "7"})
    assert replayed(await after.post(headers={"x-customer": "7"}))
    assert not replayed(await after.post(headers={"x-admin": "7"}))
    assert code(await after.post()) == (400, "IDEMPOTENCY_SCOPE_MISSING")
    assert len(after.titles()) == 2


@anywhere
async def test_identify_may_find_the_tenant_through_a_dependency(open_shop):
    def tenant(x_tenant: Annotated[str, Header()]):
        return x_tenant

    def identify(user, tenant=Depends(tenant)):
        return Caller(user.id, tenant)

    shop = await open_shop(identify=identify)
    shop.route()
    assert [replayed(await shop.post(headers={"x-tenant": t})) for t in "aba"] == [0, 0, 1]
    assert code(await shop.post()) == (400, "VALIDATION_FAILED")


@anywhere
async def test_authentication_runs_once_a_request_with_the_routes_scopes(open_shop):
    asked = []

    def authenticate(scopes: SecurityScopes, user: User):
        asked.append(scopes.scopes)
        return user

    shop = await open_shop(authenticate=authenticate)

    @shop.app.post("/orders")
    async def handler(user=Security(authenticate, scopes=["write"])):
        return user.id

    assert [(await shop.post()).json()["data"] for _ in range(2)] == ["ana", "ana"]
    assert asked == [["write"], ["write"]]


@anywhere
async def test_a_user_that_is_no_caller_fails_by_name(open_shop, caplog):
    shop = await open_shop(identify=lambda user: user.id)
    shop.route()
    assert ((await shop.post()).status_code, shop.runs) == (500, 0)
    assert "identify=" in caplog.text


@pytest.mark.parametrize("leased", [False, True], ids=["session", "lease"])
async def test_the_commits_of_authentication_are_real_and_separate(open_shop, leased):
    shop = await open_shop(authenticate=())

    async def authenticate(user: User, _=Depends(shop.using_session(lambda s: create(s, "seen")))):
        return user

    shop.surefoot.install(shop.app, authenticate=authenticate)
    add = shop.leased_route if leased else shop.route

    def work(session):
        if shop.runs == 1:
            raise HTTPException(404)
        return create(session)

    add(work, Depends(authenticate))
    assert [(await shop.post()).status_code for _ in range(3)] == [404, 201, 201]
    assert shop.titles() == ["seen", "seen", "a", "seen"]


@anywhere
async def test_overrides_of_authentication_come_and_go(shop):
    shop.route()
    await shop.post(token="zoe")
    shop.app.dependency_overrides[current_user] = lambda: Caller("zoe")
    assert replayed(await shop.post(token=None))
    shop.app.dependency_overrides.clear()
    assert (await shop.post(token=None)).status_code == 401


@anywhere
async def test_a_dependency_overridden_with_the_librarys_session_is_exactly_once(shop):
    def get_db():
        raise NotImplementedError

    outage = OperationalError("", None, Exception())
    shop.route(lambda s: fail(outage) if shop.runs == 1 else create(s), session=get_db)
    shop.app.dependency_overrides[get_db] = shop.session
    assert [(await shop.post()).status_code for _ in range(3)] == [503, 201, 201]
    assert shop.titles() == ["a"]


@anywhere
async def test_late_routes_and_mounted_apps_are_protected(shop):
    shop.route()
    await shop.post()
    shop.app.mount("/inner", inner := FastAPI())
    await shop.post()
    shop.route(path="/late")
    inner.post("/orders", dependencies=[Depends(current_user)])(shop.using_session(create))
    for path in "/late", "/inner/orders":
        assert [replayed(await shop.post(path=path)) for _ in range(2)] == [False, True]
    assert len(shop.titles()) == 3


@anywhere
async def test_two_apps_in_one_process_do_not_meet(open_shop, tmp_path, caplog):
    one, two = await open_shop(), await open_shop(f"sqlite:///{tmp_path}/two.db")
    one.route(), two.route()
    assert [replayed(await shop.post()) for shop in (one, two)] == [False, False]
    one.route(path="/confused", session=two.session)
    assert (await one.post(path="/confused")).status_code == 500
    assert "another Surefoot" in caplog.text
    assert (one.titles(), two.titles()) == (["a"], ["a"])


@without_pooler
def test_a_test_client_needs_no_lifespan(url, is_async):
    shop = Shop(url, is_async)
    empty(shop.surefoot.engine)
    shop.route()
    client = TestClient(shop.app)
    assert [replayed(client.post("/orders", headers=headers())) for _ in range(2)] == [False, True]
    assert shop.titles() == ["a"]
    shop.surefoot.engine.dispose()


@without_pooler
async def test_protection_only_keeps_the_apps_own_bodies(open_shop):
    shop = await open_shop(envelope=False)
    shop.route()
    shop.route(lambda session: create(session) and 1 / 0, path="/faulty")
    first, retry = await shop.post(), await shop.post()
    assert (list(first.json()), retry.content, replayed(retry)) == (["id"], first.content, True)
    mismatch = await shop.post(json=1)
    assert mismatch.headers["content-type"] == "application/problem+json"
    assert code(mismatch) == (422, "IDEMPOTENT_REQUEST_MISMATCH")
    assert (await shop.post(path="/faulty")).text == "Internal Server Error"
    assert (await shop.post(path="/faulty")).status_code == 500
    assert len(shop.titles()) == 2
