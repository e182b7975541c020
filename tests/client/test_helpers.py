"""Following a 202, and walking a cursor."""

import jwt
import pytest

from surefoot.client import GaveUp, OperationFailed
from tests.client.support import ANA, new_item, orders
from tests.support.server import Server

SECRET = "a secret of thirty-two characters"


def test_a_202_and_a_201_give_the_same_result(shop, connect):
    item, client = new_item(), connect(shop.url, headers={})
    for path, status in [("/v1/orders:import", 202), ("/v1/orders", 201)]:
        response = client.request("POST", path, json={"item": item}, headers=ANA)
        assert response.status_code == status
        assert client.wait_for_result(response, headers=ANA) == {"item": item}
    assert orders(shop, item) == [item, item]


def test_a_failure_is_raised_whether_it_comes_at_once_or_later(shop, connect, httpx):
    client = connect(shop.url)
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        client.wait_for_result(client.request("POST", "/v1/orders:import", json={}))
    accepted = client.request("POST", "/v1/orders:import", json={"item": "sold out"})
    with pytest.raises(OperationFailed, match="FAILED: CONFLICT") as raised:
        client.wait_for_result(accepted)
    assert raised.value.operation["operationId"] == accepted.json()["data"]["operationId"]


@pytest.fixture
def gateway(connect, httpx):
    """A client whose POST is accepted with this `Location`, and whose polls get `reports`."""

    def gateway(location, *reports):
        def handle(request):
            client.urls.append(str(request.url))
            if request.method == "POST":
                return httpx.Response(202, headers={"Location": location, "Retry-After": "0.01"})
            return reports[len(client.urls) - 2]

        inner = httpx.MockTransport(handle)
        client = connect("https://shop.test/api", inner, follow_redirects=True)
        client.urls = []
        return client, client.request("POST", "/v1/orders")

    return gateway


def test_a_wait_that_gave_up_can_be_taken_up_again(gateway, httpx):
    running = httpx.Response(200, json={"status": "RUNNING"})
    done = httpx.Response(200, json={"status": "SUCCEEDED", "result": 7})
    client, accepted = gateway("/api/v1/operations/1", running, done)
    with pytest.raises(GaveUp) as raised:
        client.wait_for_result(accepted, deadline=0.01)
    assert raised.value.key == accepted.request.headers["Idempotency-Key"]
    assert client.wait_for_result(accepted) == 7
    assert client.urls[1:] == ["https://shop.test/api/v1/operations/1"] * 2


@pytest.mark.parametrize(
    "origin", ["https://other.test", "//other.test", "http://shop.test", "https://shop.test:444"]
)
def test_a_location_on_another_origin_is_not_followed(gateway, origin):
    client, accepted = gateway(f"{origin}/v1/operations/1")
    with pytest.raises(ValueError, match="another origin"):
        client.wait_for_result(accepted)
    assert len(client.urls) == 1


def test_a_poll_follows_no_redirect(gateway, httpx):
    away = httpx.Response(302, headers={"Location": "https://other.test"})
    client, accepted = gateway("/v1/operations/1", away)
    with pytest.raises(httpx.HTTPStatusError, match="302"):
        client.wait_for_result(accepted)
    assert len(client.urls) == 2


@pytest.fixture(scope="module")
def worklogs(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('worklogs')}/app.db"
    env = {"APP_DATABASE_URL": url, "WORKLOGS_JWT_SECRET": SECRET}
    with Server("surefoot.sample.app:app", env=env) as server:
        yield server


def test_a_walk_keeps_its_filter_and_sort(worklogs, connect, httpx):
    token = jwt.encode({"sub": new_item(), "exp": 2**32}, SECRET)
    client = connect(worklogs.url, headers={"Authorization": f"Bearer {token}"})
    url = "/v1/worklogs:listByCursor"
    assert client.items(url) == []
    requests = [{"title": title, "status": "DONE"} for title in "cadbe"] + [{"title": "open"}]
    client.request("POST", "/v1/worklogs:batchCreate", json={"requests": requests})

    by_params = client.items(
        url, params={"status": "DONE", "sort": ["title", "minutes"], "size": 2}
    )
    assert [worklog["title"] for worklog in by_params] == list("abcde")
    assert client.items(f"{url}?status=DONE&sort=title&size=2") == by_params
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        client.items(url, params={"cursor": "stale"})
    with pytest.raises(ValueError, match="listByCursor"):
        client.items("/v1/worklogs")


@pytest.mark.parametrize(
    ("on_client", "on_call"), [({"size": 1}, None), (None, {"size": 1}), (None, {})]
)
def test_a_walk_keeps_the_query_of_its_url_beside_params(worklogs, connect, on_client, on_call):
    token = jwt.encode({"sub": new_item(), "exp": 2**32}, SECRET)
    client = connect(worklogs.url, headers={"Authorization": f"Bearer {token}"}, params=on_client)
    requests = [{"title": "a"}, {"title": "b", "status": "DONE"}, {"title": "c"}]
    client.request("POST", "/v1/worklogs:batchCreate", json={"requests": requests})
    found = client.items("/v1/worklogs:listByCursor?status=OPEN&sort=title", params=on_call)
    assert [worklog["title"] for worklog in found] == ["a", "c"]
