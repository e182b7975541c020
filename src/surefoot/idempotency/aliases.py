"""The names under which routes and ways to authenticate were first stored.

A key's scope holds both names, so these keep live keys valid when a path parameter is renamed, or
when `authenticate` is reordered.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

from surefoot.core.errors import ConfigurationError
from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql

_READ = Sql("SELECT name, stored_as FROM {own}aliases WHERE kind = :kind")
_ADD = Sql("INSERT INTO {own}aliases VALUES (:kind, :name, :stored_as) ON CONFLICT DO NOTHING")
_STORED_USE_CASES = Sql("""
    SELECT use_case FROM {own}idempotency_keys GROUP BY use_case ORDER BY max(created_at) DESC
""")
_HOLDS_ANYTHING = Sql("""
    SELECT 1 WHERE EXISTS (SELECT 1 FROM {own}idempotency_keys WHERE expires_at > (SELECT {now}))
        OR EXISTS (SELECT 1 FROM {own}operations)
""")


class Authenticator(NamedTuple):
    """One way to authenticate. Its callers live in a realm of their own."""

    name: str
    function_name: str
    # Whether the app chose the name, rather than the function giving it.
    is_named: bool


def resolve_use_cases(connection: DriverConnection, wanted: Iterable[str]) -> dict[str, str]:
    """For each method and route template, the use case that its keys are stored under."""
    known = _read(connection, "route")
    if not known:
        # Keys from before this table have their route's own spelling.
        for (stored,) in connection.run(_STORED_USE_CASES):
            if "{" in stored:
                _add(connection, "route", {stored: stored, _shape(stored): stored})
    missing = {_shape(name): name for name in sorted(wanted) if _shape(name) not in known}
    known = _add(connection, "route", missing) if missing else known
    return {name: known.get(name, known[_shape(name)]) for name in wanted}


def resolve_realms(connection: DriverConnection, ways: Sequence[Authenticator]) -> dict[str, str]:
    """For each way to authenticate, the realm that its callers' keys are stored under."""
    realms = _resolve_realms(connection, ways)
    for one, other in combinations(ways, 2):
        if realms[one.name] == realms[other.name]:
            raise ConfigurationError(
                f"The entries {one.name} and {other.name} of `authenticate` have been one way to "
                "authenticate, so they would share their callers' keys. Pass a dict, and give the "
                "one that should start afresh a new name."
            )
    return realms


def _resolve_realms(connection: DriverConnection, ways: Sequence[Authenticator]) -> dict[str, str]:
    known = _read(connection, "realm")
    new = [way for way in ways if way.name not in known]
    if not new:
        return known
    if not known:
        return _add(connection, "realm", _first_realms(ways))
    realms = set(known.values())
    if len(ways) == len(realms) == 1 and not new[0].is_named:
        # The only way there is has been renamed.
        return _add(connection, "realm", {new[0].name: realms.pop()})
    unused = realms - {known[way.name] for way in ways if way.name in known}
    if unused and not new[0].is_named and connection.run(_HOLDS_ANYTHING):
        gone = next(name for name, realm in known.items() if realm in unused)
        raise ConfigurationError(
            f"`authenticate` has the new entry {new[0].name}, and no longer has {gone}. Pass a "
            f"dict, which names each: {{{gone!r}: {new[0].function_name}}} keeps its callers' keys "
            "after a rename, and a new name starts afresh."
        )
    # No function's name has a colon, so these meet none of the first realms.
    return _add(connection, "realm", {way.name: f"way:{way.name}" for way in new})


def stored_realm(connection: DriverConnection, name: str) -> str:
    """The realm of the way to authenticate that an operator names."""
    return _read(connection, "realm").get(name, name)


def _first_realms(ways: Sequence[Authenticator]) -> dict[str, str]:
    """By position, which is how keys from before this table are stored."""
    realms: dict[str, str] = {}
    for position, way in enumerate(ways):
        realm = way.function_name if position else ""
        realms[way.name] = f"{realm}#{position}" if realm in realms.values() else realm
    return realms


def _shape(use_case: str) -> str:
    return re.sub(r"\{[^}]*\}", "{}", use_case)


def _read(connection: DriverConnection, kind: str) -> dict[str, str]:
    return {row[0]: row[1] for row in connection.run(_READ, kind=kind)}


def _add(connection: DriverConnection, kind: str, aliases: dict[str, str]) -> dict[str, str]:
    """Gives all of that kind. Where another worker has come first, its entry stands."""
    for name, stored_as in aliases.items():
        connection.run(_ADD, kind=kind, name=name, stored_as=stored_as)
    return _read(connection, kind)
