"""The library's own statements, written once for both databases."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from sqlalchemy import Dialect, text

_PLAIN = re.compile(r"[A-Za-z0-9 /_.{}:-]*")
_LONGEST_INLINE = 16 * 1024

# `{own}` prefixes a table of the library's; `{now}` is the database's clock in milliseconds.
FILLINGS = {
    "postgresql": {
        "own": "surefoot.",
        "now": "(CAST(date_part('epoch', clock_timestamp()) * 1000 AS bigint)"
        " + CAST(:skew AS bigint))",
    },
    "sqlite": {
        "own": "surefoot_",
        "now": "(CAST((julianday('now') - 2440587.5) * 86400000 AS integer) + :skew)",
    },
}


class Sql:
    """A statement with `:name` parameters. `postgresql` replaces it where the two must differ."""

    def __init__(self, statement: str, *, postgresql: str | None = None) -> None:
        self._statements = {"sqlite": statement, "postgresql": postgresql or statement}
        self._compiled: dict[str, tuple[str, list[str] | None]] = {}
        self.writes = not statement.lstrip().startswith("SELECT")

    def __str__(self) -> str:
        return self._text("sqlite")[:200]

    def bind(self, dialect: Dialect, parameters: Mapping[str, Any]) -> tuple[str, Any]:
        """Give the statement and its values in the form that the driver takes."""
        flavour = dialect.driver + dialect.paramstyle
        if flavour not in self._compiled:
            compiled = text(self._text(dialect.name)).compile(dialect=dialect)
            self._compiled[flavour] = (compiled.string, compiled.positiontup)
        statement, order = self._compiled[flavour]
        return statement, parameters if order is None else [parameters[name] for name in order]

    def inline(self, parameters: Mapping[str, Any]) -> str | None:
        """Give it for PostgreSQL with its values written in, or None where one is too long."""
        try:
            return self._template % {name: _literal(value) for name, value in parameters.items()}
        except OverflowError:
            return None

    @cached_property
    def _template(self) -> str:
        return re.sub(r":(\w+)", r"%(\1)s", self._text("postgresql"))

    def _text(self, backend: str) -> str:
        return " ".join(self._statements[backend].format(**FILLINGS[backend]).split())


def _literal(value: Any) -> str:
    """Nothing is ever escaped: a value is a number, plain words, or hexadecimal."""
    if value is None:
        return "NULL"
    if isinstance(value, str):
        if _PLAIN.fullmatch(value):
            return f"'{value}'"
        return f"convert_from({_literal(value.encode())}, 'UTF8')"
    if isinstance(value, bytes):
        if len(value) > _LONGEST_INLINE:
            raise OverflowError
        return f"decode('{value.hex()}', 'hex')"
    return f"{value:d}"
