"""Settings: each is a constructor argument or an `APP_` variable."""

import os
from collections.abc import Callable, Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from surefoot.core.errors import ConfigurationError
from surefoot.core.limits import Algorithm, Limits, parse_algorithm
from surefoot.core.quantities import Duration, bare, format_duration, parse_duration, parse_size

Network = IPv4Network | IPv6Network

MAX_TTL = 72 * 3600
# An unknown variable with one of these prefixes is reported as a typo. The app may have `APP_`
# variables of its own, so other names are ignored.
_CHECKED_PREFIXES = ("APP_IDEMPOTENCY_", "APP_RATE_LIMIT_")
# These settings can hold a password, so no error message or repr shows their values.
_PRIVATE = {"database_url", "secret", "secret_previous", "rate_limit_store", "object_store"}


def parse_ttl(value: Duration) -> float:
    seconds = _parse_positive_duration(value)
    if seconds > MAX_TTL:
        raise ValueError(f"the most allowed is {format_duration(MAX_TTL)}")
    return seconds


def parse_networks(value: str | Iterable[object] | None) -> tuple[Network, ...]:
    """Parse a list of IP addresses and networks, which commas or spaces separate."""
    names = value.replace(",", " ").split() if isinstance(value, str) else value or ()
    try:
        return tuple(
            _as_ipv4_if_mapped(ip_network(str(name).strip(), strict=False)) for name in names
        )
    except (ValueError, TypeError):
        raise ValueError("list addresses or networks, such as 10.0.0.0/8,::1") from None


def _as_ipv4_if_mapped(network: Network) -> Network:
    mapped = getattr(network.network_address, "ipv4_mapped", None)
    return IPv4Network((mapped, network.prefixlen - 96)) if mapped else network


def _parse_positive_duration(value: Duration) -> float:
    seconds = parse_duration(value)
    if seconds < 0.001:
        raise ValueError("it must be at least 1ms")
    return seconds


def _parse_overlap(value: Duration | None) -> float | None:
    if value is None:
        return None
    return float("inf") if _lower_case(value) == "none" else parse_duration(value)


def _url_parser(*schemes: str) -> Callable[[str | None], str | None]:
    """Make a parser for a store's URL. It returns None for the word `database`, the default."""

    def parse(value: str | None) -> str | None:
        if value is None or _lower_case(value) == "database":
            return None
        scheme, separator, rest = bare(value).partition("://")
        if not separator or scheme.lower() not in schemes:
            raise ValueError("it must start with " + " or ".join(f"{s}://" for s in schemes))
        return f"{scheme.lower()}://{rest}"

    return parse


def _parse_secret(value: str | None) -> str | None:
    if value is not None and not (isinstance(value, str) and len(value.strip()) >= 16):
        raise ValueError("it must be at least 16 random characters")
    return value and value.strip()


def _lower_case(value: Any) -> Any:
    return bare(value).lower() if isinstance(value, str) else value


def _setting(default: Any, description: str) -> Any:
    return Field(default=default, description=description)


_Flag = Annotated[bool, BeforeValidator(_lower_case)]
_PositiveDuration = Annotated[float, PlainValidator(_parse_positive_duration)]
_REDIS_SCHEMES = ("redis", "rediss", "valkey", "valkeys", "redis+cluster", "rediss+cluster")


class Settings(BaseSettings):
    """The service's settings, parsed. Durations are held in seconds and sizes in bytes."""

    model_config = SettingsConfigDict(
        env_prefix="APP_", env_ignore_empty=True, enable_decoding=False, frozen=True
    )

    database_url: str | None = _setting(None, "The app's PostgreSQL or SQLite database. Required.")
    database_pool_size: int = Field(
        default=8,
        ge=1,
        description="Connections per process for async sessions, and as many for blocking ones, "
        "where Surefoot makes the engine.",
    )
    database_idle_timeout: _PositiveDuration = _setting(
        "60s", "How long PostgreSQL lets a writing transaction sit idle before it ends it."
    )
    database_timeout: _PositiveDuration = _setting(
        "30s", "How long to wait for PostgreSQL's answer to a statement, except in an operation."
    )
    auto_migrate: _Flag = _setting("true", "Bring the library's tables up to date at start-up.")
    secret: Annotated[str | None, PlainValidator(_parse_secret)] = _setting(
        None, "Protects stored responses. Unset, one is generated into the database."
    )
    secret_previous: str | None = _setting(
        None, "The secret being replaced, or `generated`. Needed for one start."
    )
    idempotency_ttl: Annotated[float, PlainValidator(parse_ttl)] = _setting(
        "24h", "How long a key is remembered; at most `72h`."
    )
    idempotency_wait: Annotated[float, PlainValidator(parse_duration)] = _setting(
        "200ms", "How long a duplicate waits for the request that is running."
    )
    idempotency_lease: _PositiveDuration = _setting(
        "30s", "How long after a process dies its leased keys and operations count as running."
    )
    idempotency_storage_limit: Annotated[int, PlainValidator(parse_size)] = _setting(
        "1GiB", "How much of one caller's responses above 8 KiB is stored in a UTC day."
    )
    jwt_rotation_overlap: Annotated[float | None, PlainValidator(_parse_overlap)] = _setting(
        None, "How long an old signing key stays valid; no TTL may exceed it. `none` without JWTs."
    )
    object_store: Annotated[str | None, PlainValidator(_url_parser("s3", "file"))] = _setting(
        None, "Where responses above 8 KiB go: `s3://bucket/prefix` or `file://…`."
    )
    operations_runner: _Flag = _setting(
        "true", "Run operations in the web process. Turn it off where `surefoot worker` runs them."
    )
    operations_concurrency: int = Field(
        default=4, ge=1, description="Operations that one process runs at once."
    )
    operations_grace: Annotated[float, PlainValidator(parse_duration)] = _setting(
        "20s", "How long running operations and steps get to finish at shutdown."
    )
    rate_limit_enabled: _Flag = _setting("true", "Count requests.")
    rate_limit_observe: _Flag = _setting("false", "Report callers over a limit, but refuse none.")
    rate_limit: Annotated[Limits, PlainValidator(Limits.parse)] = _setting(
        "600/minute", "Each caller's limit; separate several with commas."
    )
    rate_limit_algorithm: Annotated[str | Algorithm, PlainValidator(parse_algorithm)] = _setting(
        "fixed-window", "`fixed-window` or `sliding-window`."
    )
    rate_limit_store: Annotated[str | None, PlainValidator(_url_parser(*_REDIS_SCHEMES))] = (
        _setting("database", "Where counters live: `database`, or a Redis or Valkey URL.")
    )
    rate_limit_timeout: _PositiveDuration = _setting(
        "200ms", "How long a request waits for the counter store before that counts as down."
    )
    rate_limit_on_outage: Annotated[Literal["allow", "refuse"], BeforeValidator(_lower_case)] = (
        _setting(
            "allow", "While the counter store is down: `allow` requests, or `refuse` them with 503."
        )
    )
    trusted_proxies: Annotated[tuple[Network, ...], PlainValidator(parse_networks)] = _setting(
        None, "Addresses or networks whose `X-Forwarded-For` is read, comma-separated."
    )
    max_body_size: Annotated[int, PlainValidator(parse_size)] = _setting(
        "10MiB", "The largest request body."
    )

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        return ((name, value) for name, value in super().__repr_args__() if name not in _PRIVATE)

    def check_ttl(self, ttl: float, owner: str) -> None:
        """Refuse a TTL above `APP_JWT_ROTATION_OVERLAP`. `owner` names the TTL in the error.

        A client may retry with the token of its first attempt, so that token must stay verifiable
        for as long as the idempotency key lives.
        """
        overlap = self.jwt_rotation_overlap
        if overlap is not None and ttl > overlap:
            raise ConfigurationError(
                f"{owner} is {format_duration(ttl)}, above APP_JWT_ROTATION_OVERLAP "
                f"({format_duration(overlap)}); lower the TTL or lengthen the overlap."
            )


def variable_name(setting: str) -> str:
    return f"APP_{setting.upper()}"


def read_settings(arguments: dict[str, Any]) -> Settings:
    """Read the settings from `Surefoot()`'s arguments, and the rest from the environment.

    Raises a `ConfigurationError` of one line for the first setting that is wrong.
    """
    known = {variable_name(setting) for setting in Settings.model_fields}
    for name in os.environ:
        if name.upper().startswith(_CHECKED_PREFIXES) and name.upper() not in known:
            family = sorted(other for other in known if other[:8] == name[:8].upper())
            raise ConfigurationError(f"{name} is not a setting; there are {', '.join(family)}.")
    if unknown := arguments.keys() - Settings.model_fields.keys():
        raise ConfigurationError(f"Surefoot() has no argument named {min(unknown)}.")
    try:
        return Settings(**{name: value for name, value in arguments.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        setting = str(fault["loc"][0])
        shown = "not valid" if setting in _PRIVATE else " ".join(str(fault["input"]).split())
        reason = str(fault.get("ctx", {}).get("error", fault["msg"].lower()))
        raise ConfigurationError(f"{variable_name(setting)} is {shown}; {reason}.") from None
