"""The `Prefer` header of RFC 7240, as far as it concerns operations."""

import re
from typing import NamedTuple

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')


class Preferences(NamedTuple):
    respond_async: bool
    # How many seconds the client will wait for an operation's result, or None if it did not say.
    wait: int | None


def read_preferences(header: str | None) -> Preferences:
    """Parse a `Prefer` header. Ignore malformed preferences, and repeats of an earlier one."""
    if not header:
        return Preferences(respond_async=False, wait=None)
    text = _QUOTED.sub(lambda quoted: quoted[1] if quoted[1].isdigit() else "", header)
    stated: dict[str, str] = {}
    for preference in text.lower().split(","):
        name, _, value = preference.partition(";")[0].partition("=")
        stated.setdefault(name.strip(), value.strip())
    respond_async = "respond-async" in stated
    if re.fullmatch(r"[0-9]{1,9}", wait := stated.get("wait", "")):
        return Preferences(respond_async, int(wait))
    return Preferences(respond_async, 0 if respond_async else None)
