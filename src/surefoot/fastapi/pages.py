"""What a list handler is given, and what it returns."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, overload

from pydantic import BaseModel
from sqlalchemy import Select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.http.answers import WithMeta
from surefoot.pagination.cursors import Tokens
from surefoot.pagination.fields import Order
from surefoot.pagination.reading import Walk, read_numbered
from surefoot.pagination.sessions import run_in
from surefoot.pagination.sources import Source, Sources

Item = TypeVar("Item")
Result = TypeVar("Result")


class PageInfo(BaseModel):
    number: int
    size: int
    total: int
    sort: list[str]


class PageMeta(BaseModel):
    page: PageInfo


class Page(WithMeta, Generic[Item]):
    """One page, by number."""

    data: list[Item]
    meta: PageMeta


class CursorInfo(BaseModel):
    next: str | None
    size: int
    sort: list[str]


class CursorMeta(BaseModel):
    cursor: CursorInfo


class CursorPage(WithMeta, Generic[Item]):
    """One page, by cursor. `meta.cursor.next` is null on the last."""

    data: list[Item]
    meta: CursorMeta


@dataclass
class _Request(Generic[Result]):
    size: int
    sort: tuple[Order, ...]
    # By the fields' names in Python. Only those that the client sent.
    filters: Mapping[str, Any]
    _sources: Sources = field(repr=False)
    _answer: Callable[[Iterable[Any], dict[str, Any]], Result] = field(repr=False)

    @overload
    def fetch(
        self, session: AsyncSession, query: Select[*tuple[Any, ...]]
    ) -> Awaitable[Result]: ...
    @overload
    def fetch(self, session: Session, query: Select[*tuple[Any, ...]]) -> Result: ...
    def fetch(self, session: Session | AsyncSession, query: Select[*tuple[Any, ...]]) -> Any:
        """Filter, sort and page `query`. With an async session, await the result."""
        return run_in(session, self._read, self._sources.of(query, self.sort, self.filters))

    def _read(self, session: Session, source: Source) -> Result:
        raise NotImplementedError

    def _info(self, **facts: Any) -> dict[str, Any]:
        return {"size": self.size, "sort": self._sources.fields.spell(self.sort), **facts}


@dataclass
class PageRequest(_Request[Page[Item]], Generic[Item]):
    """The page that a client asked for by number."""

    number: int

    @property
    def offset(self) -> int:
        return self.number * self.size

    def page(self, items: Iterable[Any], total: int) -> Page[Item]:
        """The answer for `items` that the handler has filtered, sorted and cut out itself."""
        return self._answer(items, {"page": self._info(number=self.number, total=total)})

    def _read(self, session: Session, source: Source) -> Page[Item]:
        return self.page(*read_numbered(session, source, self.offset, self.size))


@dataclass
class CursorRequest(_Request[CursorPage[Item]], Generic[Item]):
    """The page that a client asked for by cursor."""

    _tokens: Tokens = field(repr=False)
    _bookmark: Any = field(repr=False)

    def _read(self, session: Session, source: Source) -> CursorPage[Item]:
        items, following = Walk(session, source, self._tokens).read(self._bookmark, self.size)
        return self._answer(items, {"cursor": self._info(next=following)})
