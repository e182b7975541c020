"""The library's own statements, written once for both databases."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

from sqlalchemy import Dialect, text

Rows = Sequence[Sequence[Any]]


class Sql:
    """A statement with `:name` parameters. `postgresql` replaces it where the two must differ.

    Each database fills in three placeholders: `{own}`, the prefix of the library's tables; `{now}`,
    its clock in milliseconds; and `{skip_locked}`, which skips rows that others have locked.
    """

    def __init__(self, statement: str, *, postgresql: str | None = None) -> None:
        self._variants = {"sqlite": statement, "postgresql": postgresql or statement}
        self._compiled: dict[tuple[str, str], tuple[str, list[str] | None]] = {}
        # On SQLite, a statement that writes must first queue for the write lock.
        self.writes = not statement.lstrip().startswith("SELECT")
        # The test kit simulates crashes at the statements that use certain tables.
        self.tables = {part.split()[0].rstrip(",)") for part in statement.split("{own}")[1:]}

    def bind(
        self, dialect: Dialect, fillings: Mapping[str, str], parameters: Mapping[str, Any]
    ) -> tuple[str, Any]:
        """Return the statement and its values in the form that the driver takes."""
        driver = dialect.driver, dialect.paramstyle
        if driver not in self._compiled:
            written = self._variants[dialect.name].format(**fillings)
            compiled = text(" ".join(written.split())).compile(dialect=dialect)
            self._compiled[driver] = (compiled.string, compiled.positiontup)
        statement, order = self._compiled[driver]
        return statement, parameters if order is None else [*map(parameters.__getitem__, order)]


class BatchSql:
    """A statement that serves several requests at once.

    It reads their values from the placeholder `{given}`, a table with one row for each request.
    `columns` names that table's columns and their PostgreSQL types: "id text, size bigint".
    """

    def __init__(self, columns: str, statement: str, *, postgresql: str | None = None) -> None:
        types = dict(column.split() for column in columns.split(","))
        self._columns = tuple(types)
        self._statement = statement
        # A subquery hides each array's length, so PostgreSQL keeps one plan for every batch.
        arrays = ", ".join(f"(SELECT CAST(:{name} AS {kind}[]))" for name, kind in types.items())
        given = f"unnest({arrays}) AS given ({', '.join(types)})"
        self._for_postgresql = Sql((postgresql or statement).replace("{given}", given))
        self._for_sqlite = cache(self._with_values_list)

    def with_rows(self, dialect: Dialect, rows: Rows) -> tuple[Sql, dict[str, Any]]:
        """Return the statement for these rows, and its parameters."""
        if dialect.name == "postgresql":
            columns = map(list, zip(*rows, strict=True))
            return self._for_postgresql, dict(zip(self._columns, columns, strict=True))
        return self._for_sqlite(len(rows)), numbered(self._columns, rows)

    def _with_values_list(self, count: int) -> Sql:
        """Make the statement for `count` rows on SQLite, which has no array parameters."""
        rows = (", ".join(f":n{n}_{name}" for name in self._columns) for n in range(count))
        columns = ", ".join(f"column{n} AS {name}" for n, name in enumerate(self._columns, 1))
        given = f"(SELECT {columns} FROM (VALUES ({'), ('.join(rows)}))) AS given"
        return Sql(self._statement.replace("{given}", given))


def numbered(fields: tuple[str, ...], rows: Rows) -> dict[str, Any]:
    """The parameters of a statement for several rows: `n0_id` is the first row's `id`."""
    return dict(zip(_parameter_names(fields, len(rows)), chain(*rows), strict=True))


@cache
def _parameter_names(fields: tuple[str, ...], count: int) -> list[str]:
    return [f"n{n}_{field}" for n in range(count) for field in fields]
