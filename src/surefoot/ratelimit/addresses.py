"""The address that a request is counted by."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

Network = IPv4Network | IPv6Network

# Where a proxy of one's own can be. `is_private` differs between Python versions.
_PRIVATE = [
    ip_network(name)
    for name in (
        *("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.168.0.0/16", "::1", "fc00::/7", "fe80::/10"),
    )
]


class Origin(NamedTuple):
    address: str
    # A proxy that is not trusted stands in front, so many clients have this address.
    shared: bool = False


def parse_networks(value: str | Iterable[object] | None) -> tuple[Network, ...]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value or ()
    try:
        return tuple(_unmapped(ip_network(str(name).strip(), strict=False)) for name in names)
    except (ValueError, TypeError):
        raise ValueError("list addresses or networks, such as 10.0.0.0/8,::1") from None


def find_origin(
    peer: str, forwarded_for: str | None, trusted: Sequence[Network], is_forwarded: bool
) -> Origin:
    """Walk `X-Forwarded-For` from the right, for as long as trusted proxies wrote it.

    `is_forwarded` says that the request has that header or another that proxies add.
    """
    address = _parse(peer)
    if address is None:
        # A Unix socket has no address, and only a proxy on this host can reach it.
        address = IPv4Address("127.0.0.1")
    if forwarded_for is None or not any(address in network for network in trusted):
        shared = is_forwarded and any(address in network for network in _PRIVATE)
        return Origin(_counted_as(address), shared)
    for hop in reversed(forwarded_for.split(",")):
        client = _parse(hop.strip()[:64])
        if client is None:
            break
        address = client
        if not any(address in network for network in trusted):
            break
    return Origin(_counted_as(address))


def _unmapped(network: Network) -> Network:
    mapped = getattr(network.network_address, "ipv4_mapped", None)
    return IPv4Network((mapped, network.prefixlen - 96)) if mapped else network


@lru_cache(maxsize=4096)
def _parse(text: str) -> IPv4Address | IPv6Address | None:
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
def _counted_as(address: IPv4Address | IPv6Address) -> str:
    if isinstance(address, IPv4Address):
        return str(address)
    # One subscriber holds a whole /64.
    return str(IPv6Network((int(address), 64), strict=False))
