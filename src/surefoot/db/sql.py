"""The library's own statements, written once for both databases."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

from sqlalchemy import Dialect, text

Rows = Sequence[Sequence[Any]]


class Sql:
    """A statement with `:name` parameters. `postgresql` replaces it where the two must differ.

    Each database fills in `{own}`, the prefix of the library's tables; `{now}`, its clock in
    milliseconds; and `{skip_locked}`, which passes over rows that others hold.
    """

    def __init__(self, statement: str, *, postgresql: str | None = None) -> None:
        self._statement = statement
        self._variants = {"postgresql": postgresql}
        self._compiled: dict[tuple[str, str], tuple[str, list[str] | None]] = {}
        self.writes = not statement.lstrip().startswith("SELECT")

    def bind(
        self, dialect: Dialect, fillings: Mapping[str, str], parameters: Mapping[str, Any]
    ) -> tuple[str, Any]:
        """Give the statement and its values in the form that the driver takes."""
        driver = dialect.driver, dialect.paramstyle
        if driver not in self._compiled:
            written = self.for_database(dialect.name).format(**fillings)
            compiled = text(" ".join(written.split())).compile(dialect=dialect)
            self._compiled[driver] = (compiled.string, compiled.positiontup)
        statement, order = self._compiled[driver]
        return statement, parameters if order is None else [*map(parameters.__getitem__, order)]

    def for_database(self, name: str) -> str:
        return self._variants.get(name) or self._statement


def numbered(fields: tuple[str, ...], rows: Rows) -> dict[str, Any]:
    """The parameters of a statement for several rows: `n0_id` is the first row's `id`."""
    return dict(zip(_names(fields, len(rows)), chain(*rows), strict=True))


@cache
def _names(fields: tuple[str, ...], count: int) -> list[str]:
    return [f"n{n}_{field}" for n in range(count) for field in fields]
