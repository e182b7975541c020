"""The rules of `surefoot check`. Each yields what is wrong with a route, and how to fix it."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from surefoot.check.changes import compare
from surefoot.check.routes import Route
from surefoot.core.quantities import format_duration
from surefoot.openapi import facts
from surefoot.openapi.references import Json, alternatives, resolve
from surefoot.openapi.schemas import is_array
from surefoot.rest import media

SNAPSHOT = "snapshot"

# The value that the `ttl` rule assumes if APP_JWT_ROTATION_OVERLAP is not set.
_ASSUMED_OVERLAP = 24 * 3600
_VERSION = re.compile(r"/v[0-9]+(?:(?:alpha|beta)[0-9]*)?(?=[/:]|$)")
_NAME = re.compile(r"[a-z][a-zA-Z0-9]*")
_SIZE_PARAMETERS = {"size", "limit", "pagesize", "perpage"}
_PAGING_PARAMETERS = {"page", "cursor", "offset", *_SIZE_PARAMETERS}
# The JSON Schema keywords that put an upper limit on a page size.
_CAPS = {"maximum", "exclusiveMaximum", "enum", "const"}
_SINGULAR_IN_S = re.compile(r"ss$|sis$|^(status|alias|bus|bonus|campus|canvas|census|corpus|lens)$")
_PLURAL_WITHOUT_S = re.compile(
    r"(people|children|women|^men|data|media|criteria|feet|teeth|mice|staff|personnel|info"
    r"|information|equipment|feedback|software|hardware|evidence|aircraft|fish|sheep)$"
)


class Fault(NamedTuple):
    rule: str
    where: str
    message: str


def find_faults(routes: list[Route]) -> Iterator[Fault]:
    for route in routes:
        is_public = route.installed.options.envelope and route.operation
        rules = SAFETY_RULES | (STYLE_RULES if is_public else {})
        waived = route.info.policy.waive
        for name, rule in rules.items():
            if name not in waived:
                yield from (Fault(name, str(route), message) for message in rule(route))
        for name in sorted(waived.difference(RULE_NAMES)):
            choices = ", ".join(RULE_NAMES)
            yield Fault("waive", str(route), f"There is no rule {name!r}; there are {choices}.")


def find_drift(routes: list[Route], snapshot: Json, current: Json) -> Iterator[Fault]:
    """Yield a fault for each difference from the snapshot, with the breaking ones first.

    A change that affects several routes, such as one to a shared schema, is reported once.
    """
    waived = {str(route) for route in routes if SNAPSHOT in route.info.policy.waive}
    routes_by_change: dict[tuple[int, str], list[str]] = {}
    for where, change in compare(snapshot, current):
        if where not in waived:
            message = f"{change.kind.name.lower()}: {change.what}."
            routes_by_change.setdefault((change.kind.value, message), []).append(where)
    for (_, message), affected in sorted(routes_by_change.items()):
        yield Fault(SNAPSHOT, ", ".join(dict.fromkeys(affected)), message)


def _version(route: Route) -> Iterator[str]:
    if not _VERSION.match(route.info.template):
        yield "The path has no version. Start it with /v1."


def _naming(route: Route) -> Iterator[str]:
    for segment in re.split("[/:]", route.info.template):
        if segment and "{" not in segment and not _NAME.fullmatch(segment):
            yield f"{segment!r} does not match {_NAME.pattern}. Write it in camelCase."


def _plural(route: Route) -> Iterator[str]:
    path, _, verb = _VERSION.sub("", route.info.template).rstrip("/").partition(":")
    segments = path.split("/")
    is_plain_post = route.method == "POST" and not verb
    ends_in_collection = is_plain_post or verb.startswith(("batch", "list")) or _returns_list(route)
    for segment, following in zip(segments, [*segments[1:], None], strict=True):
        is_collection = ends_in_collection if following is None else following.startswith("{")
        if is_collection and segment and "{" not in segment and _looks_singular(segment):
            verb_hint = (
                f", or an action as :{segment}" if is_plain_post and following is None else ""
            )
            yield f"{segment!r} looks singular. Name a collection in the plural{verb_hint}."


def _patch_format(route: Route) -> Iterator[str]:
    bodies, is_update = _bodies(route), route.method == "PATCH" and not route.info.has_verb
    if any(
        "-patch+" in media_type or (is_update and is_array(route.document, schema))
        for media_type, schema in bodies
    ):
        yield (
            "The body is a merge patch or a JSON patch. "
            "Take application/json, with a model from patch_model()."
        )
    elif is_update and bodies and not facts.takes_patch_model(route.info):
        yield (
            "The body may confuse an absent field with null or a default. "
            "Take a model from patch_model()."
        )


def _bare_batch(route: Route) -> Iterator[str]:
    may_be_batch = route.method == "POST" or route.info.has_verb
    if may_be_batch and any(is_array(route.document, schema) for _, schema in _bodies(route)):
        yield 'The body is a bare array. Take Batch[Item], which is {"requests": [...]}.'


def _paging(route: Route) -> Iterator[str]:
    if not _returns_list(route):
        return
    fix, parameters = "Depend on a Collection's by_page or by_cursor", _paging_parameters(route)
    if not parameters.keys() - {"size"}:
        yield f"The list has no paging. {fix}."
        return
    for name in sorted(parameters.keys() & _SIZE_PARAMETERS):
        sizes = alternatives(route.document, parameters[name].get("schema", {}))
        if any(size.get("type") != "null" and _CAPS.isdisjoint(size) for size in sizes):
            yield f"{parameters[name]['name']!r} has no maximum. {fix}, or add le=100."
    for members in _envelope_properties(route):
        meta = resolve(route.document, members.get("meta", {})).get("properties", {})
        if members.get("data") and not meta.keys() & {"page", "cursor"}:
            yield f"Its meta has no page or cursor. {fix}, and return a Page or a CursorPage."
            return


def _anonymous_key(route: Route) -> Iterator[str]:
    info = route.info
    if not (route.is_keyed and info.has_gates) or info.can_scope_keys:
        return
    # In protection-only mode, report only a route that asks for a key. An existing API has
    # anonymous routes, such as logins and webhooks, whose clients never send one.
    if route.installed.options.envelope or info.asks_for_key:
        yield (
            "No `authenticate` dependency gives it a caller, so any Idempotency-Key gets 400. "
            "Depend on one, which may read what your middleware has found, or declare "
            'policy(guests=True) or policy(key="ignored").'
        )


def _security_scheme(route: Route) -> Iterator[str]:
    for scheme in route.info.source.surefoot.unregistered_schemes() if route.info.has_gates else ():
        yield (
            f"It uses {scheme} but no `authenticate` dependency, so its callers are anonymous. "
            "Depend on one, or pass the route's own in Surefoot(authenticate=...)."
        )


def _ttl(route: Route) -> Iterator[str]:
    # If the overlap is set, there is nothing to check: an app with a longer TTL does not load.
    is_unset = route.installed.options.service.settings.jwt_rotation_overlap is None
    if is_unset and route.is_keyed and route.ttl > _ASSUMED_OVERLAP:
        yield (
            f"Its keys live {format_duration(route.ttl)}, above the rotation overlap "
            f"({format_duration(_ASSUMED_OVERLAP)} is assumed). Lower the TTL, or set "
            "APP_JWT_ROTATION_OVERLAP, to `none` if there are no JWTs."
        )


def _looks_singular(segment: str) -> bool:
    # Judge the last word before any `By`, so that `ordersByDay` counts as plural.
    noun = re.split("By[A-Z]", segment)[0]
    word = [segment, *re.findall("[A-Z]*[a-z]+", noun)][-1].lower()
    if word.endswith("s"):
        return _SINGULAR_IN_S.search(word) is not None
    return _PLURAL_WITHOUT_S.search(word) is None


def _bodies(route: Route) -> list[tuple[str, Json]]:
    content = resolve(route.document, route.operation.get("requestBody", {})).get("content", {})
    return [(media_type.lower(), body.get("schema", {})) for media_type, body in content.items()]


def _returns_list(route: Route) -> bool:
    """Whether the route is a GET that returns a list.

    It does if it uses a `Collection` or returns an array. An object that holds an array counts too,
    if the array is its only field or the route has paging parameters.
    """
    if route.method != "GET":
        return False
    if route.info.has_gates and facts.paging_parameters(route.info):
        return True
    document = route.document
    # A `size` parameter alone does not suggest paging, because it could be a shoe size.
    is_paged = _paging_parameters(route).keys() - {"size"} and route.info.template[-1] != "}"
    for envelope in _envelope_properties(route):
        for data in alternatives(document, envelope.get("data", {})):
            members = list(data.get("properties", {}).values())
            candidates = [data, *(members if is_paged or len(members) == 1 else ())]
            if any(is_array(document, each) for each in candidates):
                return True
    return False


def _envelope_properties(route: Route) -> list[Json]:
    """Return the properties of each JSON body that the route's 200 response may have."""
    response = resolve(route.document, route.operation.get("responses", {}).get("200", {}))
    schema = response.get("content", {}).get(media.JSON, {}).get("schema", {})
    return [each.get("properties", {}) for each in alternatives(route.document, schema)]


def _paging_parameters(route: Route) -> dict[str, Json]:
    parameters = [resolve(route.document, each) for each in route.operation.get("parameters", ())]
    named = {p["name"].replace("_", "").lower(): p for p in parameters if p["in"] == "query"}
    return {name: named[name] for name in named.keys() & _PAGING_PARAMETERS}


Rule = Callable[[Route], Iterator[str]]

# These rules skip hidden routes. They also skip an app in protection-only mode, which keeps its own
# API style.
STYLE_RULES: dict[str, Rule] = {
    "version": _version,
    "naming": _naming,
    "plural": _plural,
    "patch-format": _patch_format,
    "bare-batch": _bare_batch,
    "paging": _paging,
}
SAFETY_RULES: dict[str, Rule] = {
    "anonymous-key": _anonymous_key,
    "security-scheme": _security_scheme,
    "ttl": _ttl,
}
RULE_NAMES = (*STYLE_RULES, *SAFETY_RULES, SNAPSHOT)
