"""Walking a collection by its cursor."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import httpx
    import httpx2


def iter_items(
    client: "httpx.Client | httpx2.Client",
    url: str,
    *,
    params: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> Iterator[Any]:
    """Every item of a `:listByCursor` endpoint, fetching a page when the last one is used up.

    Raises the `HTTPStatusError` of a page that is no success.
    """
    while True:
        items, params = _read_page(client.get(url, params=params, headers=headers))
        yield from items
        if params is None:
            return


async def iter_items_async(
    client: "httpx.AsyncClient | httpx2.AsyncClient",
    url: str,
    *,
    params: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[Any]:
    """`iter_items` for an async client."""
    while True:
        items, params = _read_page(await client.get(url, params=params, headers=headers))
        for item in items:
            yield item
        if params is None:
            return


def _read_page(response: Any) -> tuple[list[Any], Mapping[str, Any] | None]:
    """The page's items, and the query for the next page if there is one."""
    match response.raise_for_status().json():
        case {"data": list(items), "meta": {"cursor": {"next": cursor}}}:
            # A cursor holds only with the filters and the sort that it was made for.
            return items, response.url.params.set("cursor", cursor) if cursor else None
    raise ValueError(f"{response.url.path} gave no meta.cursor. Use its :listByCursor endpoint.")
