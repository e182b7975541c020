"""How Alembic reaches the database. It runs this file, which is not meant to be imported."""

from typing import Any, Literal

from alembic import context
from sqlalchemy import Connection, TypeDecorator

from surefoot import include_name
from surefoot.sample.models import Base
from surefoot.sample.service import surefoot

MIGRATION_LOCK = int.from_bytes(b"worklogs")


def render_item(kind: str, item: Any, _context: object) -> str | Literal[False]:
    """Write a custom type as the type beneath it, so that a revision imports none of the app."""
    return f"sa.{item.impl!r}" if kind == "type" and isinstance(item, TypeDecorator) else False


def migrate(**where: Any) -> None:
    context.configure(
        target_metadata=Base.metadata,
        version_table="worklogs_version",
        include_name=include_name,
        render_item=render_item,
        render_as_batch=True,
        **where,
    )
    with context.begin_transaction():
        context.run_migrations()


def lock_for_migration(connection: Connection) -> None:
    """Take a lock until the transaction ends, so that only one worker migrates at a time."""
    if connection.dialect.name == "sqlite":
        # On SQLite, Alembic alters a table by copying it and dropping the original. That drop must
        # not cascade to the rows that refer to it.
        connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        connection.exec_driver_sql("PRAGMA busy_timeout = 600000")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        # At a stricter level, a worker that waited would not see the other's commit.
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")


if context.is_offline_mode():
    migrate(dialect_name=surefoot.engine.name, literal_binds=True)
else:
    with surefoot.engine.begin() as connection:
        # The migration changes this connection's settings, so it must not go back to the pool.
        connection.detach()
        lock_for_migration(connection)
        migrate(connection=connection)
