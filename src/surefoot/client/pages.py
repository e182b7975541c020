"""Iterating over a collection by following its cursors."""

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
    """Iterate over every item of a `:listByCursor` endpoint, fetching pages as they are needed.

    Args:
        client: The client to fetch with.
        url: The endpoint's URL.
        params: Query parameters, such as filters, `sort` and `size`.
        headers: Headers to send with each request.

    Yields:
        Each item, as parsed JSON.

    Raises:
        httpx.HTTPStatusError: If a response is not a success.
        ValueError: If the endpoint does not page by cursor.
    """
    query = query_of(client, url, params)
    while query is not None:
        items, query = _read_page(client.get(url, params=query, headers=headers))
        yield from items


async def iter_items_async(
    client: "httpx.AsyncClient | httpx2.AsyncClient",
    url: str,
    *,
    params: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[Any]:
    """`iter_items` for an async client.

    Args:
        client: The client to fetch with.
        url: The endpoint's URL.
        params: Query parameters, such as filters, `sort` and `size`.
        headers: Headers to send with each request.
    """
    query = query_of(client, url, params)
    while query is not None:
        items, query = _read_page(await client.get(url, params=query, headers=headers))
        for item in items:
            yield item


def query_of(client: Any, url: str, params: Mapping[str, Any] | None = None) -> Any:
    """Return the URL's own query merged with `params`, to pass as a request's `params`.

    httpx would otherwise drop the URL's query whenever the call or the client has `params`.
    """
    url_class = type(client.base_url)
    return url_class(url).params.merge(params)


def _read_page(response: Any) -> tuple[list[Any], Mapping[str, Any] | None]:
    """Return the page's items, and the query for the next page if there is one."""
    match response.raise_for_status().json():
        case {"data": list(items), "meta": {"cursor": {"next": cursor}}}:
            # Keep the rest of the query: a cursor is valid only with the same filters and sort.
            return items, response.url.params.set("cursor", cursor) if cursor else None
    raise ValueError(f"{response.url.path} gave no meta.cursor. Use its :listByCursor endpoint.")
