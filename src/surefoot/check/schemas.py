"""Comparing two JSON Schemas.

A change breaks clients if a request may hold fewer values than before, or a response more.
"""

import json
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

from surefoot.openapi.references import Json, alternatives

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_NESTED = ("allOf", "prefixItems", "propertyNames", "contentSchema")
_ANNOTATIONS = {"title", "description", "example", "examples", "deprecated", "discriminator"}
_STRUCTURE = {"properties", "required", "items", "additionalProperties", "enum", "const", "type"}


class Kind(Enum):
    BREAKING = 1
    ADDITION = 2
    OTHER = 3


class Change(NamedTuple):
    kind: Kind
    what: str


def added_and_removed(
    old: Iterable[str], new: Iterable[str], template: str, removal: Kind = Kind.BREAKING
) -> Iterator[Change]:
    """Yield a change for each name that only one side has. `template` describes a name."""
    before, after = set(old), set(new)
    for name in before - after:
        yield Change(removal, f"{template.format(name)} was removed")
    for name in after - before:
        yield Change(Kind.ADDITION, f"{template.format(name)} is new")


class SchemaComparison:
    """Compares schemas from two documents, as those of a request or of a response."""

    def __init__(self, old: Json, new: Json, is_request: bool) -> None:
        self._old, self._new, self._is_request = old, new, is_request
        # The kind of change that it is when a schema allows fewer values, and when it allows more.
        self._narrower = Kind.BREAKING if is_request else Kind.OTHER
        self._wider = Kind.ADDITION if is_request else Kind.BREAKING
        self._seen: set[str] = set()

    def changes(self, old: Json | bool, new: Json | bool, at: str) -> Iterator[Change]:
        """Yield the differences between two schemas. `at` names their place, for the messages."""
        old, new = ({} if each is True else each for each in (old, new))
        if not isinstance(old, dict) or not isinstance(new, dict):
            if old != new:
                yield self._change(
                    new is False, f"{at} is now {'allowed' if old is False else 'refused'}"
                )
            return
        # Compare each pair of references once, because a model may contain itself.
        if "$ref" in old or "$ref" in new:
            if (pair := json.dumps([old, new])) in self._seen:
                return
            self._seen.add(pair)

        before, after = _members_by_type(self._old, old), _members_by_type(self._new, new)
        if ("any" in before) != ("any" in after):
            yield self._change("any" in before, f"{at} is now {' or '.join(after)}")
            return
        for kind in before.keys() - after.keys():
            yield self._change(True, f"{at} can no longer be {kind}")
        for kind in after.keys() - before.keys():
            yield self._change(False, f"{at} can now be {kind}")
        for kind in before.keys() & after.keys():
            yield from self._compare_keywords(before[kind], after[kind], at)
            yield from self._compare_values(before[kind], after[kind], at)
            yield from self._compare_members(before[kind], after[kind], at)

    def _compare_keywords(self, old: Json, new: Json, at: str) -> Iterator[Change]:
        for keyword in (old.keys() | new.keys()) - _ANNOTATIONS - _STRUCTURE:
            before, after = old.get(keyword), new.get(keyword)
            if keyword in _NESTED and (pairs := _paired(before, after)):
                # Look inside even if both sides are equal, as a `$ref`'s target may have changed.
                for part, successor in pairs:
                    yield from self.changes(part, successor, f"{at}.{keyword}")
                continue
            if before == after or keyword.startswith("x-"):
                continue
            what = f"{at}: {keyword} went from {json.dumps(before)} to {json.dumps(after)}"
            if keyword == "default":
                # A new default changes the meaning of a request that omits the field. If the
                # default was removed, the field is reported separately as now required.
                changes_meaning = self._is_request and keyword in old and keyword in new
                yield Change(Kind.BREAKING if changes_meaning else Kind.OTHER, what)
            elif before is None or after is None:
                yield self._change(before is None, what)
            elif keyword in _LOWER_BOUNDS + _UPPER_BOUNDS:
                yield self._change((after > before) == (keyword in _LOWER_BOUNDS), what)
            else:
                # Assume the worst of any other keyword: two patterns, say, cannot be compared.
                yield Change(Kind.BREAKING, what)

    def _compare_values(self, old: Json, new: Json, at: str) -> Iterator[Change]:
        before, after = _values(old), _values(new)
        if before and after:
            for value in before - after:
                yield self._change(True, f"{at} can no longer be {value}")
            for value in after - before:
                yield self._change(False, f"{at} can now be {value}")
        elif before or after:
            yield self._change(
                not before, f"{at} is {'now' if after else 'no longer'} a fixed choice"
            )

    def _compare_members(self, old: Json, new: Json, at: str) -> Iterator[Change]:
        before, after = old.get("properties", {}), new.get("properties", {})
        was_required, required = set(old.get("required", ())), set(new.get("required", ()))
        for name in before | after:
            field = f"{at}.{name}"
            if name not in after:
                yield Change(Kind.BREAKING, f"{field} was removed")
            elif name not in before and not (self._is_request and name in required):
                yield Change(Kind.ADDITION, f"{field} is new")
            elif name in was_required ^ required:
                state = "required" if name in required else "optional"
                yield self._change(name in required, f"{field} is now {state}")
            if name in before and name in after:
                yield from self.changes(before[name], after[name], field)
        for keyword, step in (("items", "[]"), ("additionalProperties", ".*")):
            # `additionalProperties: false` is not compared in a response, because clients are
            # expected to ignore unknown fields.
            parts = [each.get(keyword, True) for each in (old, new)]
            if (keyword in old or keyword in new) and (self._is_request or False not in parts):
                yield from self.changes(parts[0], parts[1], at + step)

    def _change(self, is_narrower: bool, what: str) -> Change:
        """Classify a change by whether the schema now allows fewer values or more."""
        return Change(self._narrower if is_narrower else self._wider, what)


def _members_by_type(document: Json, schema: Json) -> dict[str, Json]:
    """Index a union's members by type, so that old and new members can be paired.

    If a type occurs again, the later member's key also has its title or its position.
    """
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
    """Pair a keyword's old and new subschemas. Return nothing if their number has changed."""
    before, after = ([each] if isinstance(each, dict) else each or [] for each in (old, new))
    return list(zip(before, after, strict=True)) if len(before) == len(after) else []


def _values(schema: Json) -> set[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    return {json.dumps(value) for value in values}
