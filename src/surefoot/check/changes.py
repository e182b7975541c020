"""Comparing two OpenAPI documents, to find what would break a client of the old one."""

import re
from collections.abc import Iterator
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

from surefoot.check.schemas import Change, Kind, SchemaComparison, added_and_removed
from surefoot.openapi.deprecations import sunset_of
from surefoot.openapi.document import KEY_TTL
from surefoot.openapi.failures import ERROR_CODES
from surefoot.openapi.references import Json, operations, resolve

_WHOLE_DOCUMENT = "the document"


def compare(old: Json, new: Json) -> Iterator[tuple[str, Change]]:
    """Yield each change between two documents, with the route that it affects.

    Any difference gives at least one change, except the removal of a route after its sunset.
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
            found = comparison.compare_operation(before[route][1], after[route][1])
            changes += [(where, change) for change in found]
    schemes, kept = (each.get("components", {}).get("securitySchemes", {}) for each in (old, new))
    for name in schemes.keys() & kept.keys():
        if _how_to_authenticate(schemes[name]) != _how_to_authenticate(kept[name]):
            changes.append(
                (_WHOLE_DOCUMENT, Change(Kind.BREAKING, f"the security scheme {name} changed"))
            )
    yield from changes or [
        (_WHOLE_DOCUMENT, Change(Kind.OTHER, "descriptions, names or metadata changed"))
    ]


class _Comparison:
    """Compares the parts of two documents. It keeps both whole, to resolve their `$ref`s."""

    def __init__(self, old: Json, new: Json) -> None:
        self._old, self._new = old, new

    def compare_operation(self, old: Json, new: Json) -> Iterator[Change]:
        if old.get("operationId") != new.get("operationId"):
            yield Change(Kind.OTHER, "the operationId changed, which renames a generated method")
        yield from _compare_deprecation(old, new)
        yield from _compare_security(old.get("security") or [{}], new.get("security") or [{}])
        yield from self._compare_parameters(
            _parameters(self._old, old), _parameters(self._new, new)
        )

        body, new_body = self._resolved(old.get("requestBody", {}), new.get("requestBody", {}))
        yield from _compare_requirement(body, new_body, "the request body")
        yield from self._compare_content(body, new_body, "request", is_request=True)

        yield from self._compare_responses(old.get("responses", {}), new.get("responses", {}))
        codes, new_codes = (
            {f"{status} {code}" for status, at in each.get(ERROR_CODES, {}).items() for code in at}
            for each in (old, new)
        )
        yield from added_and_removed(codes, new_codes, "the error {}", removal=Kind.OTHER)

    def _compare_parameters(self, old: Json, new: Json) -> Iterator[Change]:
        yield from added_and_removed(
            old, [n for n in new if n in old or not new[n].get("required")], "{}"
        )
        for name, parameter in new.items():
            yield from _compare_requirement(old.get(name, {}), parameter, name)
            if name in old:
                yield from self._compare_schema(old[name], parameter, name, is_request=True)
                if (ttl := old[name].get(KEY_TTL, 0)) != (new_ttl := parameter.get(KEY_TTL, 0)):
                    kind = Kind.BREAKING if new_ttl < ttl else Kind.ADDITION
                    yield Change(kind, f"keys expire after {new_ttl} seconds, not {ttl}")

    def _compare_responses(self, old: Json, new: Json) -> Iterator[Change]:
        before, after = ([status for status in each if status[0] in "23"] for each in (old, new))
        yield from added_and_removed(before, after, "the status {}")
        for status in old.keys() & new.keys():
            response, successor = self._resolved(old[status], new[status])
            label = f"response {status}" if status[0] in "23" else "error"
            before, after = ([*map(str.lower, r.get("headers", ()))] for r in (response, successor))
            yield from added_and_removed(before, after, f"the {label} header {{}}")
            yield from self._compare_content(response, successor, label, is_request=False)

    def _compare_content(
        self, old: Json, new: Json, label: str, is_request: bool
    ) -> Iterator[Change]:
        before, after = old.get("content", {}), new.get("content", {})
        yield from added_and_removed(before, after, f"the {label} type {{}}")
        for kind in before.keys() & after.keys():
            yield from self._compare_schema(before[kind], after[kind], f"{label} body", is_request)

    def _compare_schema(self, old: Json, new: Json, at: str, is_request: bool) -> Iterator[Change]:
        before, after = (each.get("schema") or each.get("itemSchema") or {} for each in (old, new))
        return SchemaComparison(self._old, self._new, is_request).changes(before, after, at)

    def _resolved(self, old: Json, new: Json) -> tuple[Json, Json]:
        return resolve(self._old, old), resolve(self._new, new)


def _without_retired(old: Json, new: Json) -> Json:
    """Return `old` without the routes that were removed after their sunset.

    If there are any, the components that `new` no longer has are left out as well.
    """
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
            section: {n: each for n, each in components.get(section, {}).items() if n in existing}
            for section, existing in new["components"].items()
        }
    return old


def _compare_deprecation(old: Json, new: Json) -> Iterator[Change]:
    if new.get("deprecated") and not old.get("deprecated"):
        yield Change(Kind.OTHER, "the route is now deprecated")
    if (sunset := sunset_of(new)) != (promised := sunset_of(old)):
        is_sooner = sunset is not None and sunset < (promised or datetime.now(UTC))
        what = f"its sunset went from {promised or 'none'} to {sunset or 'none'}"
        yield Change(Kind.BREAKING if is_sooner else Kind.OTHER, what)


def _by_route(document: Json) -> dict[str, tuple[str, Json]]:
    """Index a document's operations by route, each with its label, such as `GET /orders/{id}`.

    Path parameters are identified by position, because renaming one does not affect clients.
    """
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


def _compare_requirement(old: Json, new: Json, name: str) -> Iterator[Change]:
    """Report a parameter or a body that has become required, or optional."""
    if new.get("required") and not old.get("required"):
        yield Change(Kind.BREAKING, f"{name} is now required")
    elif new and old.get("required") and not new.get("required"):
        yield Change(Kind.ADDITION, f"{name} is now optional")


def _compare_security(old: list[Json], new: list[Json]) -> Iterator[Change]:
    """Compare two lists of security requirements. A client needs to meet only one in a list."""

    def satisfies(held: Json, asked: Json) -> bool:
        return all(name in held and {*scopes} <= {*held[name]} for name, scopes in asked.items())

    if not all(any(satisfies(held, asked) for asked in new) for held in old):
        yield Change(Kind.BREAKING, "the route needs different or more credentials")
    elif not all(any(satisfies(held, asked) for asked in old) for held in new):
        yield Change(Kind.ADDITION, "the route accepts different or fewer credentials")


def _how_to_authenticate(scheme: Json) -> list[Any]:
    """Return the parts of a security scheme that a client depends on."""
    urls = {
        (name, flow.get("tokenUrl"), flow.get("authorizationUrl"))
        for name, flow in scheme.get("flows", {}).items()
    }
    return [urls, *map(scheme.get, ("type", "in", "name", "scheme", "openIdConnectUrl"))]
