"""Comparing JSON Schemas. A client breaks if it may send less, or may be given more."""

import json
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

from surefoot.openapi.references import Json, alternatives

_FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_NESTED = ("allOf", "prefixItems", "propertyNames", "contentSchema")
_WORDING = {"title", "description", "example", "examples", "deprecated", "discriminator"}
_STRUCTURE = {"properties", "required", "items", "additionalProperties", "enum", "const", "type"}


class Kind(Enum):
    BREAKING = 1
    ADDITION = 2
    OTHER = 3


class Change(NamedTuple):
    kind: Kind
    what: str


def arrivals(
    old: Iterable[str], new: Iterable[str], template: str, removal: Kind = Kind.BREAKING
) -> Iterator[Change]:
    before, after = set(old), set(new)
    for name in before - after:
        yield Change(removal, f"{template.format(name)} was removed")
    for name in after - before:
        yield Change(Kind.ADDITION, f"{template.format(name)} is new")


class SchemaComparison:
    """`is_sent` is for what the client sends, as opposed to what it is given."""

    def __init__(self, old: Json, new: Json, is_sent: bool) -> None:
        self._old, self._new, self._is_sent = old, new, is_sent
        self._narrower = Kind.BREAKING if is_sent else Kind.OTHER
        self._wider = Kind.ADDITION if is_sent else Kind.BREAKING
        self._seen: set[str] = set()

    def changes(self, old: Json | bool, new: Json | bool, at: str) -> Iterator[Change]:
        old, new = ({} if each is True else each for each in (old, new))
        if not isinstance(old, dict) or not isinstance(new, dict):
            if old != new:
                yield self._moved(
                    new is False, f"{at} is now {'allowed' if old is False else 'refused'}"
                )
            return
        # A model may contain itself.
        if "$ref" in old or "$ref" in new:
            if (pair := json.dumps([old, new])) in self._seen:
                return
            self._seen.add(pair)

        before, after = _by_type(self._old, old), _by_type(self._new, new)
        if ("any" in before) != ("any" in after):
            yield self._moved("any" in before, f"{at} is now {' or '.join(after)}")
            return
        for kind in before.keys() - after.keys():
            yield self._moved(True, f"{at} can no longer be {kind}")
        for kind in after.keys() - before.keys():
            yield self._moved(False, f"{at} can now be {kind}")
        for kind in before.keys() & after.keys():
            yield from self._of_keywords(before[kind], after[kind], at)
            yield from self._of_values(before[kind], after[kind], at)
            yield from self._of_members(before[kind], after[kind], at)

    def _of_keywords(self, old: Json, new: Json, at: str) -> Iterator[Change]:
        for keyword in (old.keys() | new.keys()) - _WORDING - _STRUCTURE:
            before, after = old.get(keyword), new.get(keyword)
            if keyword in _NESTED and (pairs := _paired(before, after)):
                # Equal references may lead to schemas that differ.
                for part, successor in pairs:
                    yield from self.changes(part, successor, f"{at}.{keyword}")
                continue
            if before == after or keyword.startswith("x-"):
                continue
            what = f"{at}: {keyword} went from {json.dumps(before)} to {json.dumps(after)}"
            if keyword == "default":
                # Whoever left it out now gets something else. One that is gone shows as required.
                means_other = self._is_sent and keyword in old and keyword in new
                yield Change(Kind.BREAKING if means_other else Kind.OTHER, what)
            elif before is None or after is None:
                yield self._moved(before is None, what)
            elif keyword in _FLOORS + _CEILINGS:
                yield self._moved((after > before) == (keyword in _FLOORS), what)
            else:
                # Nothing shows that two patterns, say, take the same values.
                yield Change(Kind.BREAKING, what)

    def _of_values(self, old: Json, new: Json, at: str) -> Iterator[Change]:
        before, after = _values(old), _values(new)
        if before and after:
            for value in before - after:
                yield self._moved(True, f"{at} can no longer be {value}")
            for value in after - before:
                yield self._moved(False, f"{at} can now be {value}")
        elif before or after:
            yield self._moved(
                not before, f"{at} is {'now' if after else 'no longer'} a fixed choice"
            )

    def _of_members(self, old: Json, new: Json, at: str) -> Iterator[Change]:
        before, after = old.get("properties", {}), new.get("properties", {})
        was_required, required = set(old.get("required", ())), set(new.get("required", ()))
        for name in before | after:
            field = f"{at}.{name}"
            if name not in after:
                yield Change(Kind.BREAKING, f"{field} was removed")
            elif name not in before and not (self._is_sent and name in required):
                yield Change(Kind.ADDITION, f"{field} is new")
            elif name in was_required ^ required:
                state = "required" if name in required else "optional"
                yield self._moved(name in required, f"{field} is now {state}")
            if name in before and name in after:
                yield from self.changes(before[name], after[name], field)
        for keyword, step in (("items", "[]"), ("additionalProperties", ".*")):
            # Clients are expected to pass over fields that they do not know.
            parts = [each.get(keyword, True) for each in (old, new)]
            if (keyword in old or keyword in new) and (self._is_sent or False not in parts):
                yield from self.changes(parts[0], parts[1], at + step)

    def _moved(self, is_narrower: bool, what: str) -> Change:
        return Change(self._narrower if is_narrower else self._wider, what)


def _by_type(document: Json, schema: Json) -> dict[str, Json]:
    """The members of a union go by their type. Further ones of a type go by their title too."""
    members = [
        member | {"type": kind}
        for member in alternatives(document, schema)
        for kinds in [member.get("type", "any")]
        for kind in ([kinds] if isinstance(kinds, str) else kinds)
    ]
    named: dict[str, Json] = {}
    for position, member in enumerate(members):
        kind = member["type"]
        for name in (kind, f"{kind} {member.get('title', position)}", f"{kind} {position}"):
            if named.setdefault(name, member) is member:
                break
    return named


def _paired(old: Any, new: Any) -> list[tuple[Json, Json]]:
    """A keyword's schemas side by side, if it has as many as before."""
    before, after = ([each] if isinstance(each, dict) else each or [] for each in (old, new))
    return list(zip(before, after, strict=True)) if len(before) == len(after) else []


def _values(schema: Json) -> set[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    return {json.dumps(value) for value in values}
