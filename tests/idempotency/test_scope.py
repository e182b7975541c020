"""Whose key it is and what it covers, also across deploys, and who may be told its answer."""

from typing import Annotated

import pytest
from fastapi import Cookie, Depends, FastAPI, Header, HTTPException, Path, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import APIKeyCookie, APIKeyHeader
from sqlalchemy import event, select

from surefoot import Caller, ConfigurationError, Surefoot
from tests.idempotency.conftest import anywhere, without_pooler
from tests.idempotency.shop import Order, User, code, create, current_user, replayed, write
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio


async def name_of(user: User):
    return user.id


@anywhere
@pytest.mark.parametrize(
    "identify",
    [Caller, lambda name, tenant=None: Caller(name, tenant), lambda name, **more: Caller(name)],
)
async def test_a_client_cannot_fill_a_parameter_that_identify_did_not_declare(open_shop, identify):
    shop = await open_shop(authenticate=name_of, identify=identify)
    shop.route(create, Depends(name_of))
    assert (await shop.post(params={"tenant": "1"})).status_code == 201
    assert code(await shop.post(params={"tenant": "2"})) == (422, "IDEMPOTENT_REQUEST_MISMATCH")
    assert "tenant" not in str(shop.app.openapi()["paths"]["/orders"]["post"]["parameters"])


@anywhere
async def test_identify_gets_what_it_declares(open_shop):
    def identify(name, request: Request, org: Annotated[str, Path()], x_team: str = Header()):
        return Caller(name, f"{request.method} {org} {x_team}")

    shop = await open_shop(authenticate=name_of, identify=identify)
    shop.route(create, Depends(name_of), path="/{org}/orders")
    sent = [("a", "1"), ("a", "2"), ("b", "1"), ("a", "1")]
    answers = [await shop.post(path=f"/{o}/orders", headers={"x-team": t}) for o, t in sent]
    assert list(map(replayed, answers)) == [False, False, False, True]


@pytest.mark.parametrize(
    ("identify", "complaint"),
    [(str, "must give a Caller"), (lambda name, tenant: None, "tenant of `identify` must say")],
)
def test_an_identify_that_cannot_work_is_refused_by_name(identify, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Surefoot(authenticate=name_of, identify=identify).install(FastAPI())


def way(name):
    """Authenticates the callers of one role, whose ids other roles have too."""

    async def authenticate(role: Annotated[str, Header()], user: User):
        return Caller(user.id) if role == authenticate.role else None

    authenticate.__name__, authenticate.role = name, name.rstrip("2")
    return authenticate


@pytest.fixture
def deploy(open_shop):
    async def deploy(authenticate):
        shop = await open_shop(authenticate=authenticate, keep_rows=True)
        ways = list(authenticate.values() if isinstance(authenticate, dict) else authenticate)
        shop.route(create, *map(Depends, ways))
        return shop

    return deploy


async def order_id(shop, role):
    return (await shop.post(token="7", headers={"role": role})).json()["data"]["id"]


@anywhere
async def test_keys_follow_their_callers_when_the_list_is_reordered_or_grows(deploy):
    first = await deploy([way("admin"), way("customer")])
    ids = {role: await order_id(first, role) for role in ("admin", "customer")}
    later = await deploy([way("partner"), way("customer"), way("admin")])
    assert {role: await order_id(later, role) for role in ids} == ids
    assert len({*ids.values(), await order_id(later, "partner")}) == len(later.titles()) == 3


@anywhere
async def test_the_only_way_to_authenticate_can_be_renamed(deploy):
    before = await order_id(await deploy([way("admin")]), "admin")
    assert await order_id(await deploy([way("admin2")]), "admin") == before


@anywhere
async def test_a_rename_among_several_stops_start_up_and_names_the_fix(deploy, url):
    before = await order_id(await deploy([way("admin"), way("customer")]), "customer")
    surefoot = Surefoot(url, authenticate=[way("admin"), way("customer2")])
    surefoot.install(app := FastAPI())
    with pytest.raises(ConfigurationError, match=r"\{.customer.: customer2\}"):
        await runtime_of(app)
    await surefoot.aclose()
    renamed = await deploy({"customer": way("customer2"), "admin": way("admin")})
    assert await order_id(renamed, "customer") == before
    replaced = await deploy({"admin": way("admin"), "reseller": way("customer2")})
    assert await order_id(replaced, "customer") != before


@anywhere
async def test_two_ways_that_were_once_taken_for_a_rename_stop_start_up(deploy, url):
    for name in "customer", "admin":
        await runtime_of((await deploy([way(name)])).app)
    surefoot = Surefoot(url, authenticate=[way("customer"), way("admin")])
    surefoot.install(app := FastAPI())
    with pytest.raises(ConfigurationError, match="would share"):
        await runtime_of(app)
    await surefoot.aclose()


def test_two_ways_that_cannot_be_told_apart_must_be_named():
    with pytest.raises(ConfigurationError, match="Name each"):
        Surefoot(authenticate=[way("user"), way("user")]).install(FastAPI())


@without_pooler
@pytest.mark.parametrize("is_async", [True], indirect=True)
@pytest.mark.parametrize("stored_by", ["this release", "storage version 1"])
async def test_a_key_follows_a_renamed_path_parameter(open_shop, stored_by):
    before, after = await open_shop(), await open_shop()
    before.route(path="/orders/{id}/refunds")
    after.route(path="/orders/{order_id:int}/refunds")
    first = await before.post(path="/orders/7/refunds")
    if stored_by == "storage version 1":
        before.query("DELETE FROM {own}aliases")
    retry = await after.post(path="/orders/7/refunds")
    assert (replayed(retry), retry.content, after.titles()) == (True, first.content, ["a"])


@anywhere
async def test_a_header_that_authentication_reads_beside_the_credential_counts(open_shop):
    async def in_account(user: User, x_account: Annotated[str | None, Header()] = None):
        return user

    shop = await open_shop(authenticate=in_account)
    shop.route(create, Depends(in_account))
    for key, first in ("1", {"x-account": "A"}), ("2", {}):
        await shop.post(key, headers=first)
        assert replayed(await shop.post(key, "ana.refreshed", headers=first))
        assert (await shop.post(key, headers={"x-account": "B"})).status_code == 422


@anywhere
async def test_a_header_that_is_the_only_credential_may_change(open_shop):
    async def by_ticket(x_ticket: Annotated[str, Header()]):
        return Caller(x_ticket.partition(".")[0])

    shop = await open_shop(authenticate=by_ticket)
    shop.app.post("/orders", dependencies=[Depends(by_ticket)])(lambda: None)
    await shop.post(headers={"x-ticket": "ana.1"})
    assert replayed(await shop.post(headers={"x-ticket": "ana.2"}))


@anywhere
@pytest.mark.parametrize("hosts", [["{shop}.example.test"], ["a.example.test", "b.example.test"]])
async def test_the_host_counts_where_it_picks_the_route(shop, hosts):
    for host in hosts:
        store = FastAPI(dependencies=[Depends(current_user)])
        store.post("/orders")(lambda: None)
        shop.app.host(host, store)
    sent = ["a.example.test", "a.example.test:8000", "b.example.test"]
    answers = [await shop.post(headers={"host": host}) for host in sent]
    assert [(a.status_code, replayed(a)) for a in answers] == [(200, 0), (200, 1), (422, 0)]


class NotAMember(Exception):
    pass


@without_pooler
@pytest.mark.parametrize(
    ("failure", "status"),
    [
        *((HTTPException(403), 403), (HTTPException(401), 401), (NotAMember(), 403)),
        *((HTTPException(404), 201), (RuntimeError(), 201), (None, 201)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("envelope", [True, False])
async def test_a_handlers_access_check_is_asked_again_before_a_replay(
    open_shop, envelope, failure, status
):
    shop, authenticated, jobs = await open_shop(envelope=envelope, authenticate=()), [], []

    async def authenticate(user: User):
        authenticated.append(user)
        return user

    def check(session):
        assert session.scalar(select(1)) == 1
        event.listen(session, "after_commit", lambda _: jobs.append("sent"))
        create(session, "checked")
        if len(authenticated) > 1 and failure:
            raise failure

    async def gone(team_id: int, user=Depends(authenticate)):
        if len(authenticated) > 1:
            raise HTTPException(404)

    async def member(
        team_id: int, user=Depends(authenticate), _=Depends(shop.using_session(check))
    ):
        return user

    async def secret(_=Depends(gone), __=Depends(member)):
        return "secret"

    shop.surefoot.install(shop.app, authenticate=authenticate)
    shop.app.add_exception_handler(NotAMember, lambda *_: JSONResponse({}, 403))
    shop.add(secret, path="/teams/{team_id}/secrets")
    first, retry = [await shop.post(path="/teams/1/secrets") for _ in range(2)]
    assert (first.status_code, retry.status_code) == (201, status)
    assert ("secret" in retry.text, replayed(retry)) == (status == 201,) * 2
    assert (len(authenticated), shop.titles(), jobs) == (2, ["checked"], ["sent"])


@anywhere
async def test_a_dependency_that_takes_anything_else_is_not_run_by_a_replay(shop):
    runs = []

    def get_mailer():
        return runs

    async def welcome(user: User, mailer=Depends(get_mailer)):
        mailer.append(user.id)

    async def handler(_=Depends(welcome)):
        pass

    shop.add(handler)
    assert ([replayed(await shop.post()) for _ in range(2)], runs) == ([False, True], ["ana"])


async def by_header(key: Annotated[str, Depends(APIKeyHeader(name="X-Shop-Key"))]):
    return Caller(key)


async def by_scheme_cookie(key: Annotated[str, Depends(APIKeyCookie(name="sid"))]):
    return Caller(key)


async def by_plain_cookie(sid: Annotated[str, Cookie()]):
    return Caller(sid)


async def by_request(request: Request):
    return Caller(request.cookies["sid"])


@anywhere
@pytest.mark.parametrize("is_registered", [True, False])
@pytest.mark.parametrize(
    ("authenticate", "varies"),
    [
        *((by_header, "x-shop-key"), (by_scheme_cookie, "cookie")),
        *((by_plain_cookie, "cookie"), (by_request, "cookie")),
    ],
)
async def test_no_shared_cache_may_keep_an_authenticated_response(
    open_shop, authenticate, varies, is_registered
):
    if not is_registered and authenticate in (by_plain_cookie, by_request):
        pytest.skip("nothing marks it as authentication")
    shop = await open_shop(authenticate=authenticate if is_registered else current_user)

    @shop.app.get("/me", dependencies=[Depends(authenticate)])
    async def me(response: Response):
        response.headers.update({"Cache-Control": "max-age=60", "X-Accel-Expires": "60"})

    answer = await shop.client.get("/me", headers={"x-shop-key": "a", "cookie": "x=1; sid=a"})
    assert answer.headers["cache-control"] == "private, max-age=60"
    assert varies in answer.headers["vary"].lower() and "x-accel-expires" not in answer.headers


@anywhere
async def test_a_keyed_upload_that_the_handler_streams_is_seen_whole_by_both(shop):
    async def upload(request: Request, session=Depends(shop.session)):
        sizes = [len(chunk) async for chunk in request.stream()]
        await session.run_sync(write, f"{sum(sizes)} in pieces of {max(sizes)}")
        await session.commit()

    shop.add(upload)
    content = bytes(3 * 2**20 + 1)
    assert [replayed(await shop.post(content=content)) for _ in range(2)] == [False, True]
    assert (await shop.post(content=content[:-1] + b"x")).status_code == 422
    with shop.surefoot.engine.connect() as connection:
        assert connection.scalars(select(Order.title)).all() == [
            f"{len(content)} in pieces of {2**20}"
        ]
