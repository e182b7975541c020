"""Reading a database URL, in the forms that libpq takes as well as SQLAlchemy's."""

import re
from urllib.parse import unquote

from sqlalchemy import URL, make_url

from surefoot.core.errors import ConfigurationError
from surefoot.core.quantities import has_stray_text

# The query comes off first, as it may hold an `@`. A password may hold a bare `?` or `/`.
_QUERY = re.compile(r"\?(?=\w+=|$)")
_HOSTS = re.compile(r"(?s)([\w+]+://(?:[^:/]*(?::[^@]*)?@)?)([^/]*)(.*)")


def parse_url(written: str) -> URL:
    """Its `host` is as written: a list, with ports, where there are several."""
    if has_stray_text(written):
        raise ConfigurationError("APP_DATABASE_URL has a comment or a line break in it.")
    address, query = [*_QUERY.split(written, 1), ""][:2]
    if (parts := _HOSTS.fullmatch(address)) is None or "?" in parts[2] + parts[3]:
        raise ValueError("not a URL")
    # SQLAlchemy 2.0 would leave the database's name quoted.
    url = make_url(parts[1]).set(host=parts[2] or None, database=unquote(parts[3][1:]) or None)
    for option in filter(None, query.split("&")):
        name, value = option.split("=", 1)
        # To libpq `+` is itself. SQLAlchemy writes it for a space, which `options` is full of.
        if "+" in url.drivername or name == "options":
            value = value.replace("+", " ")
        url = url.update_query_pairs([(name, unquote(value))] if value else [], append=True)
    return url
