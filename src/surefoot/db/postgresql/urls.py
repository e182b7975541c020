"""Normalising a PostgreSQL URL, so that asyncpg and psycopg read it in the same way."""

import re
import ssl
from collections.abc import Sequence
from urllib.parse import unquote

from sqlalchemy import URL

from surefoot.core.errors import ConfigurationError

# asyncpg's names for libpq's options.
_RENAMED = {"ssl": "sslmode", "database": "dbname"}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_FLAGS = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_NUMBERS = ("connect_timeout", "timeout", "prepared_statement_cache_size", "statement_cache_size")
_WITH_PORT = re.compile(r"\[(?P<v6>.+)\](?::(?P<v6_port>.*))?|(?P<name>[^:]*):(?P<port>[^:]*)")


def normalise(url: URL) -> URL:
    """Validate a URL, and rewrite it with libpq's option names.

    As in libpq, a query option overrides the same part of the URL, and the last of a repeated
    option wins.
    """
    given = {name.lower(): values for name, values in url.normalized_query.items()}
    # Some hosts add `pgbouncer=true`. Ignore it, because `connecting.py` detects a pooler itself.
    given.pop("pgbouncer", None)
    hosts, ports = _hosts_and_ports(url, given.pop("host", ()), given.pop("port", ()))
    options = {_RENAMED.get(name, name): values[-1] for name, values in given.items()}
    if mode := options.get("sslmode", "").lower().replace("_", "-"):
        options["sslmode"] = _SSL_FLAGS.get(mode, mode)
        if options["sslmode"] not in _SSL_MODES:
            raise bad_url(f"sslmode must be one of {', '.join(_SSL_MODES)}")
    if options.get("sslrootcert") == "system":
        if options.setdefault("sslmode", "verify-full") != "verify-full":
            raise bad_url("sslrootcert=system requires sslmode=verify-full")
        # Name the system's CA file, because asyncpg does not understand `system`, and the OpenSSL
        # that is bundled in psycopg's wheels finds no certificates by itself.
        options["sslrootcert"] = ssl.get_default_verify_paths().cafile or "system"
    for name in _NUMBERS:
        if not options.get(name, "0").isdecimal():
            raise bad_url(f"{name} must be a whole number")

    host, port = hosts[0] or None, int(ports[0]) if ports[0] else None
    if len(hosts) > 1:
        options |= {"host": ",".join(hosts), "port": ",".join(ports)}
        host = port = None
    elif hosts[0].startswith(("/", "@")):
        options["host"], host = hosts[0], None
    return URL.create(
        url.drivername,
        options.pop("user", url.username),
        options.pop("password", url.password),
        host,
        port,
        options.pop("dbname", url.database),
        options,
    )


def bad_url(reason: str) -> ConfigurationError:
    """Make the error for a bad URL. It never quotes the URL, which may hold a password."""
    return ConfigurationError(f"APP_DATABASE_URL: {reason}.")


def _hosts_and_ports(
    url: URL, host_options: Sequence[str], port_options: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the hosts, and a port for each. "" stands for the default host or port."""
    if "@" in (url.host or ""):
        raise bad_url("write an @ in the password as %40")
    written = [_split_port(each) for each in (url.host or "").split(",")]
    hosts = [unquote(host) for host, _ in written]
    ports = [port or str(url.port or "") for _, port in written]
    if host_options:
        # SQLAlchemy's way to list servers is `host=h1:5432&host=h2:5432`.
        written = [_split_port(each) for each in ",".join(host_options).split(",")]
        hosts = [host for host, _ in written]
        if any(port for _, port in written):
            ports = [port for _, port in written]
    if port_options:
        ports = ",".join(port_options).split(",")
    if not all(not port or (port.isdecimal() and 0 < int(port) < 2**16) for port in ports):
        raise bad_url("a port must be a number from 1 to 65535")
    if len(ports) not in (1, len(hosts)):
        raise bad_url(f"it has {len(ports)} ports for {len(hosts)} hosts")
    return hosts, ports * (len(hosts) // len(ports))


def _split_port(server: str) -> tuple[str, str]:
    if server.startswith("/") or (parts := _WITH_PORT.fullmatch(server.strip())) is None:
        return server.strip(), ""
    return parts["v6"] or parts["name"], parts["v6_port"] or parts["port"] or ""
