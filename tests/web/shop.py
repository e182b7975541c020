"""Tables, models and checks that the HTTP tests share."""

from inspect import signature
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict
from sqlalchemy import ForeignKey, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from surefoot import Caller

ANA = {"Authorization": "Bearer ana"}
JSON = {"Content-Type": "application/json"}
PROBLEM = "application/problem+json"


def needs_fastapis(option):
    is_missing = option not in signature(FastAPI).parameters
    return pytest.mark.skipif(is_missing, reason=f"this FastAPI has no {option}=")


async def authenticate(token: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
    return Caller(token.credentials)


AUTHENTICATED = [Depends(authenticate)]


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(unique=True)
    parent: Mapped[int | None] = mapped_column(ForeignKey("notes.id"))


class VersionedNote(Base):
    __tablename__ = "versioned_notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Text(BaseModel):
    model_config = ConfigDict(from_attributes=True)
    text: str


def add(surefoot, *rows):
    with surefoot.open_sync_session() as session:
        session.add_all(rows)
        session.commit()


def texts(surefoot, table=Note):
    with surefoot.open_sync_session() as session:
        return list(session.scalars(select(table.text).order_by(table.id)))


def refusal(response):
    """The status and code of a response that must be a whole error envelope."""
    body = response.json()
    assert response.headers["content-type"] == "application/json"
    assert list(body) == ["success", "error", "meta"]
    assert body["success"] is False
    assert list(body["error"]) == ["code", "category", "retryable", "message", "details"]
    assert body["meta"] == {"requestId": response.headers["x-request-id"]}
    return response.status_code, body["error"]["code"]


def details(response):
    assert refusal(response) == (400, "VALIDATION_FAILED")
    return response.json()["error"]["details"]
