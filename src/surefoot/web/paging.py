"""`Collection`, and the dependencies that read a list endpoint's query parameters."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from inspect import Parameter
from typing import Annotated, Any, Generic, TypeVar, get_args
from urllib.parse import quote, urlencode

from fastapi import Query, Request, Response
from pydantic import BaseModel
from pydantic_core import to_json

from surefoot.core.errors import invalid, violation
from surefoot.rest.answers import WithMeta
from surefoot.rest.asgi import route_path
from surefoot.rest.pages import CursorRequest, PageRequest
from surefoot.rest.pagination.cursors import Tokens
from surefoot.rest.pagination.fields import (
    DEEP_PAGE,
    DEFAULT_SIZE,
    RESERVED,
    Declared,
    Fields,
    PageNumber,
    PageSize,
)
from surefoot.rest.pagination.sources import Sources
from surefoot.web import compat
from surefoot.web.exchange import exchange_of
from surefoot.web.routes import RouteInfo
from surefoot.web.transport import MAX_URL_SIZE

Item = TypeVar("Item", bound=BaseModel)

_CURSOR_VERB = ":listByCursor"
# RFC 9745 needs a date. Deep pages have always been deprecated, so the date is the epoch.
_DEPRECATED_SINCE = "@0"


class Collection(Generic[Item]):
    """The declaration of a list endpoint: which fields clients may sort and filter by.

    A handler depends on `by_page` or `by_cursor`, and gets the page that the client asked for.

    Args:
        model: The response model of one item. Clients use its aliases as the fields' names.
        sort: The fields to sort by. Each is the name of a field of `model`, a column, or a
            labelled SQL expression.
        filter: The fields to filter by, given as for `sort`.
        default_sort: The order when the client asks for none, written as a client would write it,
            such as `"createdAt,desc"`.

    Attributes:
        by_page: The dependency that reads `page`, `size`, `sort` and the filters, and gives a
            `PageRequest`.
        by_cursor: The dependency that reads `cursor`, `size`, `sort` and the filters, and gives a
            `CursorRequest`.
    """

    by_page: Callable[..., Awaitable[PageRequest[Item]]]
    by_cursor: Callable[..., Awaitable[CursorRequest[Item]]]

    def __init__(
        self,
        model: type[Item],
        *,
        sort: Iterable[Declared] = (),
        filter: Iterable[Declared] = (),
        default_sort: str | Sequence[str] = (),
    ) -> None:
        self._fields = fields = Fields(model, sort, filter, default_sort)
        self._sources = Sources(fields)
        page = _query("page", PageNumber, 0, "The number of the page, from 0.")
        cursor = _query("cursor", str, "", "`meta.cursor.next` of the page before, if any.")
        self.by_page = self._dependency(self._read_page, page)
        self.by_cursor = self._dependency(self._read_cursor, cursor)

    def _dependency(self, read: Callable[..., Any], start: Parameter) -> Callable[..., Any]:
        """Build `by_page` or `by_cursor`. `start` is the `page` or the `cursor` parameter."""
        fields = self._fields
        filters = {f"filter_{number}": name for number, name in enumerate(fields.filters)}
        single = {start.name, "size", *fields.filter_aliases}

        async def dependency(request: Request, response: Response, size: int, **given: Any) -> Any:
            self._refuse_misuse(request, single)
            sort = fields.parse_sort(request.query_params.getlist("sort"))
            sent = {name: given[key] for key, name in filters.items() if given[key] is not None}
            return read(request, response, given[start.name], size, sort, sent)

        parameters = [
            Parameter("request", Parameter.KEYWORD_ONLY, annotation=Request),
            Parameter("response", Parameter.KEYWORD_ONLY, annotation=Response),
            start,
            _query("size", PageSize, DEFAULT_SIZE, "The most items that the page holds."),
            *([_sort_parameter(fields)] if fields.sorts else []),
        ]
        for key, name in filters.items():
            field = fields.filters[name]
            described = f"Only items whose `{field.alias}` is exactly this."
            parameters.append(_query(key, field.annotation, None, described, alias=field.alias))
        return compat.declare(dependency, parameters)

    def _refuse_misuse(self, request: Request, single: set[str]) -> None:
        query = request.query_params
        if "order_by" in query:
            raise self._fields.sort_error("order_by", "SORT_SYNTAX_INVALID", "order_by is not used")
        if "cursor" in query and "page" in query:
            message = "cursor and page cannot be used together"
            raise invalid([violation("query", "cursor", "CURSOR_WITH_PAGE", message)])
        for name in query:
            if name in single and len(query.getlist(name)) > 1:
                message = f"{name} must be given at most once"
                raise invalid([violation("query", name, "PARAMETER_REPEATED", message)])
            # Ignoring a misspelled filter would answer with every row.
            if (meant := self._fields.misspelled(name)) and not _is_declared(request, name):
                message = f"write this filter as {meant}=value; it matches one value exactly"
                raise invalid([violation("query", meant, "FILTER_MISSPELLED", message)])

    def _read_page(self, request: Request, response: Response, number: int, *asked: Any) -> Any:
        if number > DEEP_PAGE:
            response.headers["Deprecation"] = _DEPRECATED_SINCE
            if url := _cursor_url(request):
                response.headers.append("Link", f'<{url}>; rel="successor-version"')
        size, sort, filters = asked
        return PageRequest(
            size, sort, filters, self._sources, partial(_build_page, request), number
        )

    def _read_cursor(self, request: Request, _response: Response, cursor: str, *asked: Any) -> Any:
        size, sort, filters = asked
        exchange = exchange_of(request.scope)
        keyring = exchange.runtime.keyring
        caller, realm = exchange.request.caller, exchange.request.realm
        # A cursor is valid only for the same sort and filters. The handler's own query parameters
        # count too, because they may narrow the query as a filter does.
        ours = RESERVED | self._fields.filter_aliases
        own = [pair for pair in _declared_query(request) if pair[0] not in ours]
        # The filters are digested as JSON, which cannot hold arbitrary bytes.
        as_text = {
            n: v.decode(errors="backslashreplace")
            for n, v in filters.items()
            if isinstance(v, bytes)
        }
        bound_to = (sort, filters | as_text, sorted(own, key=lambda pair: pair[0]))
        who = (caller.tenant or "", realm, caller.kind, caller.id) if caller else ()
        key = keyring.digest("cursor", request.scope["path"], *who, to_json(bound_to, fallback=str))
        tokens = Tokens(key, exchange.runtime.clock, _room_for_cursor(request, cursor))
        answer = partial(_build_page, request)
        bookmark = tokens.read(cursor) if cursor else None
        return CursorRequest(size, sort, filters, self._sources, answer, tokens, bookmark)


def _query(name: str, kind: Any, default: Any, description: str, **more: Any) -> Parameter:
    annotation = Annotated[kind, Query(description=description, **more)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _sort_parameter(fields: Fields) -> Parameter:
    aliases = [field.alias for field in fields.sorts.values()]
    steps = [alias + direction for alias in aliases for direction in ("", ",asc", ",desc")]
    description = "`field,asc` or `field,desc`. Repeat it to sort by more fields. Nulls come last."
    schema = {"items": {"type": "string", "enum": steps}, "uniqueItems": True}
    default = fields.spell(fields.default_sort)
    return _query("sort", list[str], default, description, json_schema_extra=schema)


def _build_page(request: Request, page: type[BaseModel], items: Any, meta: dict[str, Any]) -> Any:
    # If the route's response model does not say that every response is a page, tell the renderer
    # that this response is one, so that its `meta` goes into the envelope.
    model = _route(request).response_model
    members = (member for member in get_args(model) if isinstance(member, type))
    if model in (None, Any) or any(issubclass(member, WithMeta) for member in members):
        exchange_of(request.scope).renderer.has_meta = True
    return page.model_validate({"data": items, "meta": meta}, from_attributes=True, by_name=True)


def _declared_query(request: Request) -> list[tuple[str, str]]:
    """The query parameters that the route reads, other than those that authenticate."""
    names = _route(request).query_names
    return [pair for pair in request.query_params.multi_items() if pair[0] in names]


def _is_declared(request: Request, name: str) -> bool:
    """Whether the route or its authentication declares this query parameter."""
    route = _route(request)
    return name in route.query_names or name in route.authentication_query_names


def _route(request: Request) -> RouteInfo:
    route = exchange_of(request.scope).request.route
    assert route is not None
    return route


def _room_for_cursor(request: Request, cursor: str) -> int:
    """Return the most characters that the next cursor can have within the URL limit."""
    scope = request.scope
    used = len(scope.get("raw_path") or scope["path"]) + len(scope["query_string"]) - len(cursor)
    return MAX_URL_SIZE - used - len("?&cursor=&size=100")


def _cursor_url(request: Request) -> str | None:
    """Return the URL that lists the same items by cursor, if the app has such a route."""
    routes = exchange_of(request.scope).table.routes
    template = _route(request).template.rstrip("/") + _CURSOR_VERB
    if not any(route.template == template and "GET" in route.methods for route in routes):
        return None
    path = request.scope.get("root_path", "") + route_path(request.scope).rstrip("/")
    query = urlencode([pair for pair in _declared_query(request) if pair[0] != "page"])
    return quote(path) + _CURSOR_VERB + (f"?{query}" if query else "")
