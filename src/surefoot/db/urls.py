"""Reading a database URL, in the forms that libpq takes as well as SQLAlchemy's."""

import re
from urllib.parse import unquote

from sqlalchemy import URL, make_url

# The query comes off first, as it may hold an `@`. A password may hold a bare `?` or `/`.
_QUERY = re.compile(r"\?(?=\w+=|$)")
_HOSTS = re.compile(r"(?s)([\w+]+://(?:[^:/]*(?::[^@]*)?@)?)([^/]*)(.*)")


def parse_url(written: str) -> URL:
    """Its `host` is as written: a list, with ports, where there are several."""
    address, query = [*_QUERY.split(written, 1), ""][:2]
    if (parts := _HOSTS.fullmatch(address)) is None or "?" in parts[2] + parts[3]:
        raise ValueError("not a URL")
    url = make_url(parts[1] + parts[3]).set(host=parts[2] or None)
    for option in filter(None, query.split("&")):
        name, value = option.split("=", 1)
        # To libpq `+` is itself. SQLAlchemy writes it for a space, which `options` is full of.
        if "+" in url.drivername or name == "options":
            value = value.replace("+", " ")
        url = url.update_query_pairs([(name, unquote(value))] if value else [], append=True)
    return url
