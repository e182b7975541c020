"""A deprecated route says so in every response, and in the document."""

from datetime import UTC, date, datetime, timedelta, timezone

import http_sf
import pytest
from fastapi import APIRouter, FastAPI, Response
from fastapi.testclient import TestClient

from surefoot import ConfigurationError, Deprecation, policy
from tests.openapi.support import (
    SIGNED_IN,
    TOKEN,
    Order,
    assert_documented,
    make_app,
    valid_document,
)

GOING = Deprecation("2027-01-31", sunset="2027-07-31", link="https://example.com/v2")
TOLD = {
    "deprecation": "@1801353600",
    "sunset": "Sat, 31 Jul 2027 00:00:00 GMT",
    "link": '<https://example.com/v2>; rel="deprecation"',
}


def create(order: Order) -> Order:
    if order.name == "bug":
        raise RuntimeError
    return order


def told(response):
    return {name: response.headers[name] for name in TOLD if name in response.headers}


def deprecate(app, where, *policies, **options):
    """Gives the app whose document has the route, and the route's path there."""
    marked = {"dependencies": list(policies), **options}
    router = APIRouter(**marked if where == "router" else {})
    own = marked if where == "route" else {"dependencies": []}
    own["dependencies"] += [SIGNED_IN, policy(limits="4/day")]
    router.post("/orders", **own)(create)
    if where == "mounted":
        (inner := FastAPI(**marked)).include_router(router)
        app.mount("/v1", inner)
        return inner, "/orders"
    app.include_router(router, prefix="/v1", **marked if where == "included" else {})
    return app, "/v1/orders"


@pytest.mark.parametrize("where", ["route", "router", "included", "mounted"])
@pytest.mark.parametrize("is_dated", [True, False])
def test_every_response_tells_of_it_and_is_documented(sqlite_url, where, is_dated):
    app, _ = make_app(sqlite_url)
    if is_dated:
        owner, template = deprecate(app, where, policy(deprecated=GOING))
    else:
        owner, template = deprecate(app, where, deprecated=True)
    app.post("/v2/orders", dependencies=[SIGNED_IN])(create)
    keyed, tea = {**TOKEN, "Idempotency-Key": "k"}, {"name": "tea"}
    with TestClient(app, raise_server_exceptions=False) as client:
        for headers, body, status in [
            (keyed, tea, 200),
            (keyed, tea, 200),
            (TOKEN, {}, 400),
            (TOKEN, {"name": "bug"}, 500),
            ({}, tea, 401),
            (TOKEN, tea, 429),
        ]:
            response = client.post("/v1/orders", headers=headers, json=body)
            assert response.status_code == status
            assert told(response) == (TOLD if is_dated else {"deprecation": "@0"})
        response = client.post("/v1/orders", headers={**TOKEN, "Accept": "text/csv"}, json=tea)
        assert "deprecation" in response.headers
        assert_documented(owner, template, response, response.status_code)
        assert told(client.post("/v2/orders", headers=TOKEN, json=tea)) == {}
    operation = owner.openapi()["paths"][template]["post"]
    assert operation["deprecated"] is True
    assert operation.get("x-sunset") == ("2027-07-31T00:00:00+00:00" if is_dated else None)
    assert "Deprecation" in operation["responses"]["200"]["headers"]
    assert "eprecat" not in str(app.openapi()["paths"]["/v2/orders"])
    assert "eprecat" not in str(app.openapi()["components"]["responses"])


def test_an_answer_that_was_stored_before_is_replayed_with_the_news(sqlite_url):
    for policies in [], [policy(deprecated=GOING)]:
        app, _ = make_app(sqlite_url)
        deprecate(app, "route", *policies)
        with TestClient(app) as client:
            headers = {**TOKEN, "Idempotency-Key": "k"}
            response = client.post("/v1/orders", headers=headers, json={"name": "tea"})
    assert response.headers["idempotent-replayed"] and told(response) == TOLD


def test_the_handlers_own_links_stay_and_a_304_tells_of_it(sqlite_url):
    app, _ = make_app(sqlite_url)

    @app.get("/v1/basket", dependencies=[policy(deprecated=GOING)])
    def read(response: Response) -> Order:
        response.headers["Link"] = '</next>; rel="next"'
        return Order(name="tea")

    with TestClient(app) as client:
        first = client.get("/v1/basket")
        unchanged = client.get("/v1/basket", headers={"If-None-Match": first.headers["etag"]})
    assert first.links.keys() == {"next", "deprecation"}
    assert (unchanged.status_code, unchanged.headers["sunset"]) == (304, TOLD["sunset"])
    since, _ = http_sf.parse(first.headers["deprecation"].encode(), tltype="item")
    assert since.timestamp() == datetime(2027, 1, 31, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("is_asked", [True, False])
def test_protection_only_sends_the_headers_only_where_it_is_asked_to(sqlite_url, is_asked):
    app, _ = make_app(sqlite_url, envelope=False)
    deprecate(app, "route", *[policy(deprecated=GOING)] * is_asked, deprecated=True)
    with TestClient(app) as client:
        response = client.post("/v1/orders", headers=TOKEN, json={"name": "tea"})
    assert told(response) == (TOLD if is_asked else {})
    assert ("Sunset" in str(valid_document(app))) == is_asked


def test_a_moment_is_a_date_or_a_time_in_any_zone():
    in_paris = datetime(2027, 1, 31, 1, tzinfo=timezone(timedelta(hours=1)))
    moments = [date(2027, 1, 31), in_paris, " 2027-01-31T00:00:00Z\n"]
    assert {Deprecation(moment).since for moment in moments} == {GOING.since}


@pytest.mark.parametrize(
    ("since", "sunset", "reason"),
    [("01/02/2027", None, "not a date"), ("2027-02-01", "2027-01-01", "before the deprecation")],
)
def test_dates_that_make_no_sense_are_refused(since, sunset, reason):
    with pytest.raises(ConfigurationError, match=reason):
        Deprecation(since, sunset=sunset)
