"""The page requests that a list handler is given, and the page models that it returns."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, overload

from pydantic import BaseModel, Field
from sqlalchemy import SelectBase
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from surefoot.rest.answers import WithMeta
from surefoot.rest.pagination.cursors import Tokens
from surefoot.rest.pagination.fields import Order
from surefoot.rest.pagination.reading import CursorReader, read_numbered, read_uncounted
from surefoot.rest.pagination.sources import Source, Sources, run_in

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
    """The response model for a numbered page. Annotate a list handler with `-> Page[Model]`.

    Attributes:
        data: The page's items.
        meta: `meta.page` has the page's `number`, `size` and `sort`, and the `total` of all items.
    """

    data: list[Item]
    meta: PageMeta


class UncountedInfo(BaseModel):
    number: int
    size: int
    has_next: bool = Field(alias="hasNext")
    sort: list[str]


class UncountedMeta(BaseModel):
    page: UncountedInfo


class UncountedPage(WithMeta, Generic[Item]):
    """The response model for a numbered page without a total, from `fetch_uncounted`.

    Attributes:
        data: The page's items.
        meta: `meta.page` has the page's `number`, `size` and `sort`, and `hasNext`, which is false
            on the last page.
    """

    data: list[Item]
    meta: UncountedMeta


class CursorInfo(BaseModel):
    next: str | None
    size: int
    sort: list[str]


class CursorMeta(BaseModel):
    cursor: CursorInfo


class CursorPage(WithMeta, Generic[Item]):
    """The response model for a page by cursor. Annotate a handler with `-> CursorPage[Model]`.

    Attributes:
        data: The page's items.
        meta: `meta.cursor` has the page's `size` and `sort`, and `next`, the cursor of the
            following page, which is null on the last page.
    """

    data: list[Item]
    meta: CursorMeta


@dataclass
class _Request(Generic[Result]):
    """What `PageRequest` and `CursorRequest` have in common."""

    size: int
    sort: tuple[Order, ...]
    filters: Mapping[str, Any]
    _sources: Sources = field(repr=False)
    # Builds what the handler returns, from a page model, the items and the `meta`.
    _answer: Callable[[Any, Iterable[Any], dict[str, Any]], Any] = field(repr=False)

    @overload
    def fetch(self, session: AsyncSession, query: SelectBase) -> Awaitable[Result]: ...
    @overload
    def fetch(self, session: Session, query: SelectBase) -> Result: ...
    def fetch(self, session: Session | AsyncSession, query: SelectBase) -> Any:
        """Read the requested page of a query, with the client's filters and sort applied.

        Args:
            session: The session to read with. If it is an `AsyncSession`, await the result.
            query: A `select` of all the items that the caller may see, with no limit or offset.
                Its own `order_by` is replaced.

        Returns:
            The page, for the handler to return.
        """
        return run_in(session, self._read, self._sources.of(query, self.sort, self.filters))

    def _read(self, session: Session, source: Source) -> Result:
        raise NotImplementedError

    def _page(self, kind: Any, items: Iterable[Any], key: str, **facts: Any) -> Any:
        fields = self._sources.fields
        meta = {key: {"size": self.size, "sort": fields.spell(self.sort), **facts}}
        return self._answer(kind[fields.model], items, meta)


@dataclass
class PageRequest(_Request[Page[Item]], Generic[Item]):
    """The numbered page that a client asked for. A handler gets it from `Collection.by_page`.

    Attributes:
        number: The number of the page, counted from 0.
        size: The most items that the page may hold.
        sort: The fields to sort by, each with its direction.
        filters: The filter values that the client sent, by the fields' names in Python.
    """

    number: int

    @property
    def offset(self) -> int:
        """How many items come before this page."""
        return self.number * self.size

    def page(self, items: Iterable[Any], total: int) -> Page[Item]:
        """Build the page from items that the handler has fetched itself, without `fetch`.

        Args:
            items: This page's items, already filtered, sorted and sliced.
            total: How many items match the filters, on all pages together.

        Returns:
            The page, for the handler to return.
        """
        page: Page[Item] = self._page(Page, items, "page", number=self.number, total=total)
        return page

    @overload
    def fetch_uncounted(
        self, session: AsyncSession, query: SelectBase
    ) -> Awaitable[UncountedPage[Item]]: ...
    @overload
    def fetch_uncounted(self, session: Session, query: SelectBase) -> UncountedPage[Item]: ...
    def fetch_uncounted(self, session: Session | AsyncSession, query: SelectBase) -> Any:
        """Read the page as `fetch` does, but without the cost of counting all the items.

        Args:
            session: The session to read with. If it is an `AsyncSession`, await the result.
            query: A `select`, as for `fetch`.

        Returns:
            A page that says whether another follows, in place of a total.
        """
        source = self._sources.of(query, self.sort, self.filters)
        return run_in(session, self._read_uncounted, source)

    def _read_uncounted(self, session: Session, source: Source) -> Any:
        items, has_next = read_uncounted(session, source, self.offset, self.size)
        return self._page(UncountedPage, items, "page", number=self.number, has_next=has_next)

    def _read(self, session: Session, source: Source) -> Page[Item]:
        return self.page(*read_numbered(session, source, self.offset, self.size))


@dataclass
class CursorRequest(_Request[CursorPage[Item]], Generic[Item]):
    """The page that a client asked for by cursor. A handler gets it from `Collection.by_cursor`.

    Call `fetch(session, query)` to read the page, as with a `PageRequest`.

    Attributes:
        size: The most items that the page may hold.
        sort: The fields to sort by, each with its direction.
        filters: The filter values that the client sent, by the fields' names in Python.
    """

    _tokens: Tokens = field(repr=False)
    # The decrypted content of the client's cursor, or None for the first page.
    _bookmark: Any = field(repr=False)

    def _read(self, session: Session, source: Source) -> Any:
        items, following = CursorReader(session, source, self._tokens).read(
            self._bookmark, self.size
        )
        return self._page(CursorPage, items, "cursor", next=following)
