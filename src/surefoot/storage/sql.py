"""The library's own statements, written once for both databases."""

from sqlalchemy import Dialect, text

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

    def compile(self, dialect: Dialect) -> tuple[str, list[str] | None]:
        """Give the driver's text, and the order of its parameters where they go by position."""
        flavour = dialect.driver + dialect.paramstyle
        if flavour not in self._compiled:
            statement = self._statements[dialect.name].format(**FILLINGS[dialect.name])
            compiled = text(" ".join(statement.split())).compile(dialect=dialect)
            self._compiled[flavour] = (compiled.string, compiled.positiontup)
        return self._compiled[flavour]
