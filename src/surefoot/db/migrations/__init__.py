"""The library's schema: one SQL file per version and database. A blank line ends a statement."""

from importlib.resources import files

from surefoot.core.errors import ConfigurationError
from surefoot.db.connection import ManagedConnection
from surefoot.db.sql import FILLINGS, Sql

LATEST = 1

_HAS_VERSION = Sql(
    "SELECT 1 FROM sqlite_master WHERE name = 'surefoot_version'",
    postgresql="SELECT 1 FROM pg_tables WHERE schemaname = 'surefoot' AND tablename = 'version'",
)
_VERSION = Sql("SELECT max(number) FROM {own}version")
_LOCK = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'surefoot')})"


def statements(backend: str, after: int = 0) -> list[str]:
    """What takes a database from version `after` to the latest."""
    steps = []
    for number in range(after + 1, LATEST + 1):
        steps += _read(f"{number:04}.{backend}.sql")
        steps.append(f"INSERT INTO {FILLINGS[backend]['own']}version VALUES ({number});")
    return steps


def stored_version(connection: ManagedConnection) -> int:
    version: int = connection.run(_VERSION)[0][0] if connection.run(_HAS_VERSION) else 0
    if version > LATEST:
        raise ConfigurationError(
            f"The database was written by a newer Surefoot (storage version {version}; "
            f"this release knows {LATEST}). Upgrade Surefoot."
        )
    return version


def migrate(connection: ManagedConnection, allowed: bool) -> None:
    """Safe where several workers start at once: one migrates, and the others find it done."""
    if not connection.on_sqlite:
        # At a stricter level the second look, below, would not see the other worker's commit.
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
    version = stored_version(connection)
    if version == LATEST:
        return
    if not allowed:
        raise ConfigurationError(
            f"The database is at storage version {version}, not {LATEST}, and "
            "APP_AUTO_MIGRATE is off. Run `surefoot migrate`."
        )
    connection.begin_writing()
    if not connection.on_sqlite:
        connection.exec_driver_sql(_LOCK)
    for statement in statements(connection.dialect.name, stored_version(connection)):
        connection.exec_driver_sql(statement)


def prepare_side_file(connection: ManagedConnection) -> None:
    for statement in _read("side.sqlite.sql"):
        connection.exec_driver_sql(statement)


def _read(name: str) -> list[str]:
    return files(__name__).joinpath(name).read_text("utf-8").strip().split("\n\n")


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """Alembic's `include_name` hook: keeps autogenerate away from the library's tables."""
    if type_ == "schema":
        return name != "surefoot"
    return not (type_ == "table" and (name or "").startswith("surefoot_"))
