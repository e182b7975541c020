"""Finding the client's IP address, by which anonymous requests are counted."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

from surefoot.core.settings import Network

Address = IPv4Address | IPv6Address

_THIS_HOST = IPv4Address("127.0.0.1")

# The networks in which the service's own proxies can be. They are listed here, because the answers
# of `ipaddress`'s `is_private` differ between Python versions.
_PRIVATE = [
    ip_network(name)
    for name in (
        *("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.168.0.0/16", "::1", "fc00::/7", "fe80::/10"),
    )
]


class PeerSource(Enum):
    """Where the ASGI server got the address that it reports as the client's."""

    # From the socket, so it is the real peer.
    SOCKET = auto()
    # From `X-Forwarded-For`, because the server took the peer for a proxy. The peer's address is
    # lost.
    HEADER = auto()
    # Possibly from either, because `X-Forwarded-For` names the same host, with a port.
    UNKNOWN = auto()


class Origin(NamedTuple):
    """The address by which a request is counted."""

    address: str
    # Whether this is the address of a proxy that is not trusted, and so stands for many clients.
    shared: bool = False


def find_origin(
    peer: str,
    forwarded_for: str | None,
    trusted: Sequence[Network],
    is_forwarded: bool,
    source: PeerSource = PeerSource.SOCKET,
) -> Origin:
    """Choose the address to count by, from the socket's peer and `X-Forwarded-For`.

    `trusted` is `APP_TRUSTED_PROXIES`. `is_forwarded` says that the request has any header that
    proxies add, such as `X-Forwarded-For`, `Forwarded` or `X-Real-IP`.
    """
    # A Unix socket has no address, and only a proxy on this host can reach it.
    address = _parse(peer) or _THIS_HOST
    if forwarded_for is not None and source is PeerSource.HEADER:
        if not trusted:
            return Origin(_counted_as(_THIS_HOST), shared=True)
        return Origin(_counted_as(_last_untrusted_hop(_THIS_HOST, forwarded_for, trusted)))
    if forwarded_for is not None and _is_in(address, trusted):
        return Origin(_counted_as(_last_untrusted_hop(address, forwarded_for, trusted)))
    if forwarded_for is not None and source is PeerSource.UNKNOWN:
        # If the peer and the header disagree, the client may have forged either. All such requests
        # share one count, so that forging gains nothing.
        agree = trusted and _last_untrusted_hop(_THIS_HOST, forwarded_for, trusted) == address
        return Origin(_counted_as(address) if agree else "unknown")
    return Origin(_counted_as(address), is_forwarded and _is_in(address, _PRIVATE))


def counted_as(written: str) -> str:
    """Return the form in which an IP address is counted: itself, or its /64 for IPv6."""
    if (address := _parse(written)) is None:
        raise ValueError(f"{written!r} is not an IP address.")
    return _counted_as(address)


def _last_untrusted_hop(
    address: Address, forwarded_for: str, trusted: Sequence[Network]
) -> Address:
    """Read `X-Forwarded-For` from the right, up to the first address that is no trusted proxy."""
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
    # A provider gives one customer a whole /64, so counting single addresses would limit nothing.
    return str(IPv6Network((int(address), 64), strict=False))
