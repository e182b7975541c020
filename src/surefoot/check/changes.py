"""How one OpenAPI document differs from another, for a client that was written to the old one."""

import re
from collections.abc import Iterator
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

from surefoot.check.schemas import Change, Kind, SchemaComparison, arrivals
from surefoot.openapi.deprecations import sunset_of
from surefoot.openapi.document import KEY_TTL
from surefoot.openapi.failures import ERROR_CODES
from surefoot.openapi.references import Json, operations, resolve

_WHOLE = "the document"


def compare(old: Json, new: Json) -> Iterator[tuple[str, Change]]:
    """Each change, with its route. Documents that differ at all give at least one.

    Only a route whose sunset has passed may go unremarked.
    """
    comparison = _Comparison(old, new)
    old = _without_retired(old, new)
    if old == new:
        return
    before, after = _by_route(old), _by_route(new)
    changes = []
    for route, (where, operation) in (before | after).items():
        if route not in after:
            early = f" before its sunset, {sunset}" if (sunset := sunset_of(operation)) else ""
            changes.append((where, Change(Kind.BREAKING, f"the route was removed{early}")))
        elif route not in before:
            changes.append((where, Change(Kind.ADDITION, "the route is new")))
        else:
            found = comparison.of_operation(before[route][1], after[route][1])
            changes += [(where, change) for change in found]
    schemes, kept = (each.get("components", {}).get("securitySchemes", {}) for each in (old, new))
    for name in schemes.keys() & kept.keys():
        if _how_to_authenticate(schemes[name]) != _how_to_authenticate(kept[name]):
            changes.append((_WHOLE, Change(Kind.BREAKING, f"the security scheme {name} changed")))
    yield from changes or [(_WHOLE, Change(Kind.OTHER, "descriptions, names or metadata changed"))]


class _Comparison:
    def __init__(self, old: Json, new: Json) -> None:
        self._old, self._new = old, new

    def of_operation(self, old: Json, new: Json) -> Iterator[Change]:
        if old.get("operationId") != new.get("operationId"):
            yield Change(Kind.OTHER, "the operationId changed, which renames a generated method")
        yield from _of_deprecation(old, new)
        yield from _of_security(old.get("security") or [{}], new.get("security") or [{}])
        yield from self._of_parameters(_parameters(self._old, old), _parameters(self._new, new))

        body, new_body = self._resolved(old.get("requestBody", {}), new.get("requestBody", {}))
        yield from _of_requirement(body, new_body, "the request body")
        yield from self._of_content(body, new_body, "request", is_sent=True)

        yield from self._of_responses(old.get("responses", {}), new.get("responses", {}))
        codes, new_codes = (
            {f"{status} {code}" for status, at in each.get(ERROR_CODES, {}).items() for code in at}
            for each in (old, new)
        )
        yield from arrivals(codes, new_codes, "the error {}", removal=Kind.OTHER)

    def _of_parameters(self, old: Json, new: Json) -> Iterator[Change]:
        yield from arrivals(old, [n for n in new if n in old or not new[n].get("required")], "{}")
        for name, parameter in new.items():
            yield from _of_requirement(old.get(name, {}), parameter, name)
            if name in old:
                yield from self._of_schema(old[name], parameter, name, is_sent=True)
                if (ttl := old[name].get(KEY_TTL, 0)) != (new_ttl := parameter.get(KEY_TTL, 0)):
                    kind = Kind.BREAKING if new_ttl < ttl else Kind.ADDITION
                    yield Change(kind, f"keys expire after {new_ttl} seconds, not {ttl}")

    def _of_responses(self, old: Json, new: Json) -> Iterator[Change]:
        before, after = ([status for status in each if status[0] in "23"] for each in (old, new))
        yield from arrivals(before, after, "the status {}")
        for status in old.keys() & new.keys():
            response, successor = self._resolved(old[status], new[status])
            label = f"response {status}" if status[0] in "23" else "error"
            before, after = ([*map(str.lower, r.get("headers", ()))] for r in (response, successor))
            yield from arrivals(before, after, f"the {label} header {{}}")
            yield from self._of_content(response, successor, label, is_sent=False)

    def _of_content(self, old: Json, new: Json, label: str, is_sent: bool) -> Iterator[Change]:
        before, after = old.get("content", {}), new.get("content", {})
        yield from arrivals(before, after, f"the {label} type {{}}")
        for kind in before.keys() & after.keys():
            yield from self._of_schema(before[kind], after[kind], f"{label} body", is_sent)

    def _of_schema(self, old: Json, new: Json, at: str, is_sent: bool) -> Iterator[Change]:
        before, after = (each.get("schema") or each.get("itemSchema") or {} for each in (old, new))
        return SchemaComparison(self._old, self._new, is_sent).changes(before, after, at)

    def _resolved(self, old: Json, new: Json) -> tuple[Json, Json]:
        return resolve(self._old, old), resolve(self._new, new)


def _without_retired(old: Json, new: Json) -> Json:
    """Less the routes that went after their sunset, and the components that went with them."""
    kept, now = _by_route(new), datetime.now(UTC)
    retired = [
        where.split(" ", 1)
        for route, (where, operation) in _by_route(old).items()
        if route not in kept and (sunset_of(operation) or now) < now
    ]
    if not retired:
        return old
    old = deepcopy(old)
    for method, path in retired:
        del old["paths"][path][method.lower()]
    old["paths"] = {path: item for path, item in old["paths"].items() if item}
    components = old.pop("components", {})
    if "components" in new:
        old["components"] = {
            section: {n: each for n, each in components.get(section, {}).items() if n in shelf}
            for section, shelf in new["components"].items()
        }
    return old


def _of_deprecation(old: Json, new: Json) -> Iterator[Change]:
    if new.get("deprecated") and not old.get("deprecated"):
        yield Change(Kind.OTHER, "the route is now deprecated")
    if (sunset := sunset_of(new)) != (promised := sunset_of(old)):
        is_sooner = sunset is not None and sunset < (promised or datetime.now(UTC))
        what = f"its sunset went from {promised or 'none'} to {sunset or 'none'}"
        yield Change(Kind.BREAKING if is_sooner else Kind.OTHER, what)


def _by_route(document: Json) -> dict[str, tuple[str, Json]]:
    """The names of path parameters never reach the wire, so they go by position."""
    routes = {}
    for method, path, operation in operations(document):
        positions = {name: f"#{n}" for n, name in enumerate(re.findall("{(.*?)}", path), 1)}
        parameters = [
            each | {"name": positions.get(each["name"], each["name"])}
            if each.get("in") == "path"
            else each
            for each in operation.get("parameters", ())
        ]
        where = f"{method} {path}"
        routes[re.sub("{.*?}", "{}", where)] = (where, operation | {"parameters": parameters})
    return routes


def _parameters(document: Json, operation: Json) -> Json:
    found = (resolve(document, parameter) for parameter in operation["parameters"])
    return {
        f"{p['in']} parameter {p['name'].lower() if p['in'] == 'header' else p['name']}": p
        for p in found
    }


def _of_requirement(old: Json, new: Json, name: str) -> Iterator[Change]:
    if new.get("required") and not old.get("required"):
        yield Change(Kind.BREAKING, f"{name} is now required")
    elif new and old.get("required") and not new.get("required"):
        yield Change(Kind.ADDITION, f"{name} is now optional")


def _of_security(old: list[Json], new: list[Json]) -> Iterator[Change]:
    def satisfies(held: Json, asked: Json) -> bool:
        return all(name in held and {*scopes} <= {*held[name]} for name, scopes in asked.items())

    if not all(any(satisfies(held, asked) for asked in new) for held in old):
        yield Change(Kind.BREAKING, "it asks for other or more credentials")
    elif not all(any(satisfies(held, asked) for asked in old) for held in new):
        yield Change(Kind.ADDITION, "it accepts other or fewer credentials")


def _how_to_authenticate(scheme: Json) -> list[Any]:
    urls = {
        (name, flow.get("tokenUrl"), flow.get("authorizationUrl"))
        for name, flow in scheme.get("flows", {}).items()
    }
    return [urls, *map(scheme.get, ("type", "in", "name", "scheme", "openIdConnectUrl"))]
