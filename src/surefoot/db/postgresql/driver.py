"""asyncpg's connection, as the library's own engines open it."""

from typing import Any

import asyncpg


class Driver(asyncpg.Connection):  # type: ignore[misc]
    """It can send a statement in the same round trip as its next BEGIN."""

    # SQL that takes no parameters, and whose rows nobody reads.
    with_begin = ""

    def execute(self, query: str, *args: Any, **options: Any) -> Any:
        if self.with_begin and query.startswith("BEGIN"):
            return self._begin(f"{query.rstrip(';')}; {self.with_begin}", **options)
        return super().execute(query, *args, **options)

    async def _begin(self, statements: str, **options: Any) -> Any:
        self.with_begin = ""
        try:
            return await super().execute(statements, **options)
        except Exception:
            # Nobody rolls back after a BEGIN that failed, and this one's transaction is open.
            self.terminate()
            raise
