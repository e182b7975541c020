"""Creating and upgrading the library's tables.

Each storage version has SQL files in this folder, such as `0003-claims.postgresql.sql`. In them, a
blank line separates statements. A released file is never edited.
"""

from fnmatch import fnmatch
from importlib.resources import files

from sqlalchemy.exc import DBAPIError

from surefoot.core.errors import ConfigurationError
from surefoot.db.backend import Backend
from surefoot.db.connection import DriverConnection
from surefoot.db.faults import is_forbidden
from surefoot.db.runner import EngineRunner
from surefoot.db.sql import Sql

LATEST = 3

_HAS_VERSION = Sql(
    "SELECT 1 FROM sqlite_master WHERE name = 'surefoot_version'",
    postgresql="SELECT 1 FROM pg_tables WHERE schemaname = 'surefoot' AND tablename = 'version'",
)
_VERSION = Sql("SELECT max(number) FROM {own}version")
# An app that drops every table, as a restore may, leaves these functions behind. They are dropped
# before migrating from scratch, because creating them again would fail.
_DROP_FUNCTIONS = Sql(
    "SELECT 1",
    postgresql="DROP FUNCTION IF EXISTS {own}claim_new_key, {own}record_key, {own}refuse_old_claim",
)


def statements(backend: Backend, after: int = 0) -> list[str]:
    """The statements that take a database from version `after` to the latest."""
    own = backend.connection_class.FILLINGS["own"]
    steps: list[str] = []
    for number in range(after + 1, LATEST + 1):
        for file in sorted(files(__name__).iterdir(), key=lambda file: file.name):
            if fnmatch(file.name, f"{number:04}*.{backend.name}.sql"):
                steps += map(backend.adapt_migration, file.read_text("utf-8").strip().split("\n\n"))
        steps.append(f"INSERT INTO {own}version VALUES ({number});")
    return steps


def stored_version(connection: DriverConnection) -> int:
    """The database's storage version, or 0 if it has none of the library's tables."""
    version: int | None = connection.run(_VERSION)[0][0] if connection.run(_HAS_VERSION) else 0
    if version is None:
        raise ConfigurationError(
            "Surefoot's table of storage versions is empty, as after a restore of the tables "
            "without their rows. Restore the rows, or drop Surefoot's tables to start afresh."
        )
    if version > LATEST:
        raise ConfigurationError(
            f"The database was written by a newer Surefoot (storage version {version}; "
            f"this release knows {LATEST}). Upgrade Surefoot."
        )
    return version


def migrate(runner: EngineRunner, backend: Backend, allowed: bool) -> int:
    """Upgrade the database if it needs that and it is `allowed`. Returns the version found.

    If several workers start at once, one migrates and the others wait for it.
    """
    version = runner.transact_here(stored_version)
    if version == LATEST:
        return version
    if not allowed:
        raise ConfigurationError(
            f"The database is at storage version {version}, not {LATEST}, and "
            "APP_AUTO_MIGRATE is off. Run `surefoot migrate`."
        )
    try:
        runner.transact_here(_upgrade, backend)
    except DBAPIError as error:
        if not is_forbidden(error):
            raise
        raise ConfigurationError(
            f"The database is at storage version {version}, not {LATEST}, and this role may not "
            "change that. Give it a schema named surefoot, or run `surefoot migrate` as the owner."
        ) from error
    return version


def _upgrade(connection: DriverConnection, backend: Backend) -> None:
    # A migration may take long, so the time limit for statements does not apply.
    connection.watchdog = None
    backend.begin_migrating(connection)
    if (version := stored_version(connection)) == 0:
        connection.run(_DROP_FUNCTIONS)
    for statement in statements(backend, version):
        connection.run_text(statement)


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """Alembic's `include_name` hook, which keeps autogenerate from dropping Surefoot's tables.

    Pass it on in `env.py`, as `context.configure(..., include_name=include_name)`.

    Args:
        name: The name of a schema, a table or another database object.
        type_: The kind of object, such as `"schema"` or `"table"`.
        parent_names: The names of the object's schema and table. They are not used.

    Returns:
        Whether Alembic should look at the object, which is so unless it is Surefoot's.
    """
    if type_ == "schema":
        return name != "surefoot"
    return not (type_ == "table" and (name or "").startswith("surefoot_"))
