"""The tables."""

import hashlib
import json
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import DateTime, Enum, Index, String, Text, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from surefoot import Caller, UlidType, new_ulid


class Status(StrEnum):
    OPEN = "OPEN"
    DONE = "DONE"


class UtcDateTime(TypeDecorator[datetime]):
    """A timestamp that is always read as UTC, even from SQLite, which stores no time zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def _now() -> datetime:
    return datetime.now(UTC)


def owner_of(caller: Caller) -> str:
    """Return the value of the `owner` column: a hash of the caller's tenant, kind and id."""
    identity = json.dumps([caller.tenant or "", caller.kind, caller.id])
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


class Base(DeclarativeBase):
    pass


class Worklog(Base):
    __tablename__ = "worklogs"

    id: Mapped[str] = mapped_column(UlidType, primary_key=True, default=new_ulid)
    owner: Mapped[str] = mapped_column(String(32))
    title: Mapped[str] = mapped_column(String(200))
    description: Mapped[str | None] = mapped_column(Text)
    status: Mapped[Status] = mapped_column(Enum(Status, native_enum=False))
    minutes: Mapped[int | None]
    reference: Mapped[str | None] = mapped_column(String(200))
    version: Mapped[int] = mapped_column()
    created_at: Mapped[datetime] = mapped_column(UtcDateTime, default=_now)
    updated_at: Mapped[datetime] = mapped_column(UtcDateTime, default=_now, onupdate=_now)

    __table_args__ = (
        UniqueConstraint("owner", "reference", name="worklogs_reference"),
        # Each sort has an index, which serves both directions. Its last column, the id, breaks
        # ties.
        Index("worklogs_by_created_at", "owner", "created_at", "id"),
        Index("worklogs_by_title", "owner", "title", "id"),
        Index("worklogs_by_minutes", "owner", "minutes", "id"),
        Index("worklogs_by_status", "owner", "status", "created_at", "id"),
    )
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012 - SQLAlchemy's own convention


class InvoiceStatus(StrEnum):
    OPEN = "OPEN"
    PAID = "PAID"
    VOID = "VOID"


class Invoice(Base):
    __tablename__ = "invoices"

    id: Mapped[str] = mapped_column(UlidType, primary_key=True, default=new_ulid)
    owner: Mapped[str] = mapped_column(String(32))
    cents: Mapped[int]
    status: Mapped[InvoiceStatus] = mapped_column(Enum(InvoiceStatus, native_enum=False))
    charge: Mapped[str | None] = mapped_column(String(26))


class Charge(Base):
    """A charge that the stand-in payment provider has recorded."""

    __tablename__ = "provider_charges"

    key: Mapped[str] = mapped_column(String(36), primary_key=True)
    id: Mapped[str] = mapped_column(UlidType, default=new_ulid)
    cents: Mapped[int]
    refund: Mapped[str | None] = mapped_column(String(36))
