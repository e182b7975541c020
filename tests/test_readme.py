"""The README's two fragments, run inside the app that they take for granted."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi.testclient import TestClient
from pydantic import BaseModel, ConfigDict
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

README = Path(__file__).parent.parent / "README.md"


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[str]
    item: Mapped[str]


class NewOrder(BaseModel):
    item: str


class OrderOut(NewOrder):
    model_config = ConfigDict(from_attributes=True)
    id: int


def current_user(token=Depends(HTTPBearer())):
    return SimpleNamespace(id=token.credentials)


def test_the_three_lines_make_a_route_exactly_once(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_DATABASE_URL", f"sqlite:///{tmp_path}/app.db")
    given = (Annotated, AsyncSession, Depends, NewOrder, Order, OrderOut, current_user)
    names = {each.__name__: each for each in given} | {"app": FastAPI(), "User": SimpleNamespace}
    for fragment in re.findall(r"^```py\n(.*?)^```", README.read_text(), re.DOTALL | re.MULTILINE):
        exec(fragment, names)
    Base.metadata.create_all(names["surefoot"].engine)

    headers = {"Authorization": "Bearer ana", "Idempotency-Key": "k"}
    with TestClient(names["app"], headers=headers) as client:
        first, retry = (client.post("/v1/orders", json={"item": "tea"}) for _ in range(2))
        with names["surefoot"].open_sync_session() as session:
            assert session.scalar(select(func.count(Order.id))) == 1
    assert first.json() == {"success": True, "data": {"item": "tea", "id": 1}, "meta": {}}
    assert (retry.content, retry.headers["Idempotent-Replayed"]) == (first.content, "true")
