"""The address that a request is counted by."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

from surefoot.core.settings import Network

Address = IPv4Address | IPv6Address

_THIS_HOST = IPv4Address("127.0.0.1")

# Where a proxy of one's own can be. `is_private` differs between Python versions.
_PRIVATE = [
    ip_network(name)
    for name in (
        *("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.168.0.0/16", "::1", "fc00::/7", "fe80::/10"),
    )
]


class PeerSource(Enum):
    """Where the server got the client's address."""

    SOCKET = auto()
    # From `X-Forwarded-For`, as it takes the real peer for a proxy. The real one is lost.
    HEADER = auto()
    # From either: the header names the same host, with a port.
    UNKNOWN = auto()


class Origin(NamedTuple):
    address: str
    # A proxy that is not trusted stands in front, so many clients have this address.
    shared: bool = False


def find_origin(
    peer: str,
    forwarded_for: str | None,
    trusted: Sequence[Network],
    is_forwarded: bool,
    source: PeerSource = PeerSource.SOCKET,
) -> Origin:
    """`is_forwarded` says that the request has `X-Forwarded-For` or another that proxies add."""
    # A Unix socket has no address, and only a proxy on this host can reach it.
    address = _parse(peer) or _THIS_HOST
    if forwarded_for is not None and source is PeerSource.HEADER:
        if not trusted:
            return Origin(_counted_as(_THIS_HOST), shared=True)
        return Origin(_counted_as(_walk(_THIS_HOST, forwarded_for, trusted)))
    if forwarded_for is not None and _is_in(address, trusted):
        return Origin(_counted_as(_walk(address, forwarded_for, trusted)))
    if forwarded_for is not None and source is PeerSource.UNKNOWN:
        # Unless both readings agree, the client has forged one, and cannot be told from others.
        agree = trusted and _walk(_THIS_HOST, forwarded_for, trusted) == address
        return Origin(_counted_as(address) if agree else "unknown")
    return Origin(_counted_as(address), is_forwarded and _is_in(address, _PRIVATE))


def counted_as(written: str) -> str:
    if (address := _parse(written)) is None:
        raise ValueError(f"{written!r} is not an IP address.")
    return _counted_as(address)


def _walk(address: Address, forwarded_for: str, trusted: Sequence[Network]) -> Address:
    """Read `X-Forwarded-For` from the right, for as long as trusted proxies wrote it."""
    for hop in reversed(forwarded_for.split(",")):
        client = _parse(hop.strip()[:64])
        if client is None:
            break
        address = client
        if not _is_in(address, trusted):
            break
    return address


def _is_in(address: Address, networks: Sequence[Network]) -> bool:
    return any(address in network for network in networks)


@lru_cache(maxsize=4096)
def _parse(text: str) -> Address | None:
    host = text.strip().strip('"')
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@lru_cache(maxsize=4096)
def _counted_as(address: Address) -> str:
    if isinstance(address, IPv4Address):
        return str(address)
    # One subscriber holds a whole /64.
    return str(IPv6Network((int(address), 64), strict=False))
