from shop.auth import get_current_user
from shop.models import User

ANA = {"username": "ana", "password": "correct horse"}


def test_a_user_signs_up_and_orders(client):
    assert client.post("/users", data=ANA).status_code == 201
    token = client.post("/token", data=ANA).json()["access_token"]
    client.headers["Authorization"] = f"Bearer {token}"
    order = client.post("/orders", json={"item": "tea"})
    assert (order.status_code, order.json()) == (201, {"id": 1, "item": "tea", "user_id": 1})
    assert client.get("/orders").json() == [order.json()]


def test_errors_are_fastapis(client):
    assert client.get("/orders").json() == {"detail": "Not authenticated"}
    assert client.post("/token", data=ANA).json() == {"detail": "Wrong name or password"}
    assert client.get("/nowhere").json() == {"detail": "Not Found"}


def test_an_overridden_user_is_validated_and_served(client):
    client.app.dependency_overrides[get_current_user] = lambda: User(id=7, name="stand-in")
    refused = client.post("/orders", json={"item": ""})
    assert (refused.status_code, refused.json()["detail"][0]["loc"]) == (422, ["body", "item"])
    assert client.post("/orders", json={"item": "tea"}).json()["user_id"] == 7
