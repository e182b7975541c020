"""Reading one page from a `Source`, by number or by cursor."""

import hashlib
from typing import Any

from sqlalchemy import BigInteger, Row, and_, literal, or_
from sqlalchemy.orm import Session

from surefoot.core.errors import ApiError
from surefoot.rest.pagination import keyset
from surefoot.rest.pagination.cursors import Tokens, encode, unusable_cursor
from surefoot.rest.pagination.keyset import Position
from surefoot.rest.pagination.sources import Rows, Source, execute

_MOST_ANCHORS = 32


def read_numbered(session: Session, source: Source, offset: int, size: int) -> tuple[Any, int]:
    """Return a page's items and the total count. One statement reads both, so that they agree."""
    count = source.count()
    rows = _slice(session, source, offset, size, count.correlate(None).scalar_subquery())
    if rows:
        return source.items(session, rows), rows[0][-1]
    return [], execute(session, count).scalar_one() if offset else 0


def read_uncounted(session: Session, source: Source, offset: int, size: int) -> tuple[Any, bool]:
    """Return a page's items, and whether more items follow them."""
    rows = _slice(session, source, offset, size + 1)
    return source.items(session, rows[:size]), len(rows) > size


def _slice(session: Session, source: Source, offset: int, size: int, *columns: Any) -> Rows:
    statement = source.rows.add_columns(*columns).order_by(*source.ordering.clauses).limit(size)
    return source.read(session, statement.offset(literal(offset, BigInteger) if offset else None))


class CursorReader:
    """Reads the page that follows a cursor, and makes the next cursor.

    The content of a cursor is a bookmark. That is usually `("after", position)`, with the sort
    values of the last row that the client was sent.

    If those values are too long for a URL, the bookmark is `("anchors", [...])`. An anchor is a
    digest of a row's position, followed by the row's primary key. There is one for the last row
    that was sent and for each of the next few. The next page continues from the first of these
    rows that has been neither deleted nor moved in the order.
    """

    def __init__(self, session: Session, source: Source, tokens: Tokens) -> None:
        self._session, self._source, self._tokens = session, source, tokens
        self._keys, self._identity = source.ordering.keys, source.ordering.identity
        self._rows = source.rows.add_columns(*source.ordering.position)
        self._dialect = session.get_bind(clause=self._rows).dialect

    def read(self, bookmark: Any, size: int) -> tuple[Any, str | None]:
        """Return the items that follow a bookmark, and the next cursor if more items follow."""
        kind, content = bookmark or ("after", None)
        # Read one extra row, to learn whether there is another page.
        if kind == "anchors" and content:
            rows = self._from_anchors(content, size + 1)
        elif content is None or len(self._keys) - len(content) in (0, self._source.ordering.extra):
            rows = self._after(content, size + 1)
        else:
            raise unusable_cursor()
        cursor = self._tokens.write(self._bookmark(rows[size - 1])) if len(rows) > size else None
        return self._source.items(self._session, rows[:size]), cursor

    def _after(self, position: Position | None, wanted: int) -> list[Row[Any]]:
        rows: list[Row[Any]] = []
        for conditions, ordering in keyset.ranges(self._keys, position, self._dialect):
            statement = self._rows.where(*conditions).order_by(*ordering).limit(wanted - len(rows))
            rows += self._source.read(self._session, statement)
            if len(rows) == wanted:
                break
        return rows

    def _bookmark(self, last: Row[Any]) -> Any:
        position = self._position(last)
        if self._tokens.fits(bookmark := ("after", position)):
            return bookmark
        rows = [last, *self._after(position, _MOST_ANCHORS)]
        anchors: list[Any] = [self._anchor(row) for row in rows]
        if len(rows) <= _MOST_ANCHORS:
            # None marks the end of the collection.
            anchors.append(None)
        while not self._tokens.fits(("anchors", anchors)):
            anchors.pop()
            if not anchors:
                raise ApiError("URI_TOO_LONG", "This URL leaves no room for a cursor.")
        return "anchors", anchors

    def _from_anchors(self, anchors: list[Any], wanted: int) -> list[Row[Any]]:
        primary_key = self._keys[-self._identity :]
        each = [and_(*keyset.equal(primary_key, a[1:], self._dialect)) for a in anchors if a]
        rows = self._source.read(self._session, self._rows.where(or_(*each)))
        unmoved = {self._anchor(row)[0]: row for row in rows}
        for index, anchor in enumerate(anchors):
            if anchor is None:
                return []
            if (row := unmoved.get(anchor[0])) is not None:
                # The client has had only the first anchor's row, so any other starts this page.
                unserved = [row] if index else []
                return unserved + self._after(self._position(row), wanted - len(unserved))
        raise unusable_cursor()

    def _position(self, row: Row[Any]) -> Position:
        return list(row[-len(self._keys) :])

    def _anchor(self, row: Row[Any]) -> list[Any]:
        position = self._position(row)
        return [hashlib.sha256(encode(position)).hexdigest()[:16], *position[-self._identity :]]
