import itertools
import threading

import httpx
import pytest

from surefoot.testing import assert_survives_race, assert_survives_retry, move_clock

both = pytest.mark.parametrize("assert_survives", [assert_survives_retry, assert_survives_race])


@pytest.fixture
def small_shop(open_shop, sqlite_url):
    return open_shop(sqlite_url)


@both
def test_protected_routes_pass(shop, assert_survives):
    response = assert_survives(lambda key: shop.post("/v1/orders", key), shop.orders)
    assert response.json()["data"] == {"ordered": True}
    assert "Idempotent-Replayed" not in response.headers
    assert_survives(lambda key: shop.post("/v1/charges", key), lambda: len(shop.charges))
    assert (shop.orders(), len(shop.charges)) == (1, 1)


@both
def test_a_route_that_ignores_the_key_fails(small_shop, assert_survives):
    with pytest.raises(AssertionError, match=r"did the work [28] times"):
        assert_survives(lambda key: small_shop.post("/v1/unkeyed", key), small_shop.orders)


@both
def test_a_count_that_sees_nothing_fails(small_shop, assert_survives):
    with pytest.raises(AssertionError, match="did the work 0 times"):
        assert_survives(lambda key: small_shop.post("/v1/orders", key), lambda: 0)


@both
def test_a_request_that_is_refused_fails_with_its_answer(small_shop, assert_survives):
    with pytest.raises(AssertionError, match=r"got 404.*RESOURCE_NOT_FOUND"):
        assert_survives(lambda key: small_shop.post("/v1/typo", key), small_shop.orders)


@both
@pytest.mark.parametrize(
    ("headers", "complaint"), [({}, "not a replay"), ({"Idempotent-Replayed": "true"}, "differs")]
)
def test_work_done_once_but_answered_anew_fails(assert_survives, headers, complaint):
    done, numbers = set(), itertools.count()

    def send(key):
        done.add(key)
        return httpx.Response(201, json=next(numbers), headers=headers)

    with pytest.raises(AssertionError, match=complaint):
        assert_survives(send, lambda: len(done))


def test_a_race_finds_what_a_retry_does_not():
    """Look, then act: safe for one request after another."""
    done, all_looked = [], threading.Barrier(1)

    def send(key):
        if key in done:
            return httpx.Response(201, headers={"Idempotent-Replayed": "true"})
        all_looked.wait(60)
        done.append(key)
        return httpx.Response(201)

    assert_survives_retry(send, lambda: len(done))
    all_looked = threading.Barrier(3)
    with pytest.raises(AssertionError, match="3 requests at once did the work 3 times"):
        assert_survives_race(send, lambda: len(done), racers=3)


@both
def test_an_async_client_is_refused_by_name(assert_survives):
    async def send(key):
        return httpx.Response(201)

    with pytest.raises(TypeError, match="TestClient"):
        assert_survives(send, lambda: 0)


def test_the_clock_expires_keys_and_moves_back(shop):
    shop.post("/v1/orders", "kept")
    shop.post("/v1/orders", "expires")
    with move_clock(shop.surefoot, "23h"):
        shop.post("/v1/orders", "expires")
        assert shop.orders() == 2
        move_clock(shop.surefoot, "2h")
        shop.post("/v1/orders", "expires")
        assert shop.orders() == 3
    assert shop.post("/v1/orders", "kept").headers["Idempotent-Replayed"] == "true"


def test_the_clock_ends_a_rate_limit_window(shop):
    # Three, since midnight may fall between two.
    assert 429 in [shop.post("/v1/limited", key).status_code for key in "abc"]
    move_clock(shop.surefoot, "1d")
    assert shop.post("/v1/limited", "d").status_code == 201
