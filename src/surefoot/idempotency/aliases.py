"""The names under which routes and authenticators were first stored.

A key's scope holds a use case, which is normally the method and the route's template, and the realm
of the `authenticate` dependency that recognised the caller. The table of aliases remembers both as
they first were, so that live keys stay valid when a path parameter or an authenticator is renamed,
or `authenticate` is reordered.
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
    """One entry of `authenticate`. Each has its own realm, so customer 7 is not admin 7."""

    name: str
    function_name: str
    # Whether the app chose the name, as a key of a dict. Otherwise it is the function's name.
    is_named: bool


def resolve_use_cases(connection: DriverConnection, wanted: Iterable[str]) -> dict[str, str]:
    """Map each "METHOD /template" to the use case that its keys are stored under."""
    known = _read(connection, "route")
    if not known:
        # Keys that were stored before the table of aliases existed use their route's template as it
        # was spelled then.
        for (stored,) in connection.run(_STORED_USE_CASES):
            if "{" in stored:
                _add(
                    connection, "route", {stored: stored, _without_parameter_names(stored): stored}
                )
    missing = {
        _without_parameter_names(name): name
        for name in sorted(wanted)
        if _without_parameter_names(name) not in known
    }
    known = _add(connection, "route", missing) if missing else known
    return {name: known.get(name, known[_without_parameter_names(name)]) for name in wanted}


def resolve_realms(
    connection: DriverConnection, entries: Sequence[Authenticator]
) -> dict[str, str]:
    """Map each authenticator's name to the realm that its callers' keys are stored under."""
    realms = _resolve_realms(connection, entries)
    for one, other in combinations(entries, 2):
        if realms[one.name] == realms[other.name]:
            raise ConfigurationError(
                f"The entries {one.name} and {other.name} of `authenticate` are an old and a new "
                "name of the same entry, so they would share their callers' keys. Pass a dict, and "
                "give a new name to the entry that should start with no keys."
            )
    return realms


def _resolve_realms(
    connection: DriverConnection, entries: Sequence[Authenticator]
) -> dict[str, str]:
    known = _read(connection, "realm")
    new = [entry for entry in entries if entry.name not in known]
    if not new:
        return known
    if not known:
        return _add(connection, "realm", _first_realms(entries))
    realms = set(known.values())
    if len(entries) == len(realms) == 1 and not new[0].is_named:
        # There was one authenticator and there still is one, so it has only been renamed.
        return _add(connection, "realm", {new[0].name: realms.pop()})
    unused = realms - {known[entry.name] for entry in entries if entry.name in known}
    if unused and not new[0].is_named and connection.run(_HOLDS_ANYTHING):
        gone = next(name for name, realm in known.items() if realm in unused)
        raise ConfigurationError(
            f"`authenticate` has the new entry {new[0].name}, and no longer has {gone}. Pass a "
            f"dict, which names each: {{{gone!r}: {new[0].function_name}}} keeps its callers' keys "
            "after a rename, and a new name starts afresh."
        )
    # The stored prefix has a colon, which no function's name has, so a new realm never equals one
    # from `_first_realms`.
    return _add(connection, "realm", {entry.name: f"way:{entry.name}" for entry in new})


def stored_realm(connection: DriverConnection, name: str) -> str:
    """Return the realm of the authenticator with this name, or else the name itself."""
    return _read(connection, "realm").get(name, name)


def _first_realms(entries: Sequence[Authenticator]) -> dict[str, str]:
    """Assign realms by position, as releases did before the table of aliases existed."""
    realms: dict[str, str] = {}
    for position, entry in enumerate(entries):
        realm = entry.function_name if position else ""
        realms[entry.name] = f"{realm}#{position}" if realm in realms.values() else realm
    return realms


def _without_parameter_names(use_case: str) -> str:
    return re.sub(r"\{[^}]*\}", "{}", use_case)


def _read(connection: DriverConnection, kind: str) -> dict[str, str]:
    return {row[0]: row[1] for row in connection.run(_READ, kind=kind)}


def _add(connection: DriverConnection, kind: str, aliases: dict[str, str]) -> dict[str, str]:
    """Store aliases, and return all of that kind. One that another worker stored first wins."""
    for name, stored_as in aliases.items():
        connection.run(_ADD, kind=kind, name=name, stored_as=stored_as)
    return _read(connection, kind)
