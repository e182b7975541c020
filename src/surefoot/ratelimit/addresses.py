"""The address that a request is counted by."""

from collections.abc import Sequence
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import NamedTuple

_SHARED_ADDRESS_SPACE = IPv4Network("100.64.0.0/10")


class Origin(NamedTuple):
    address: str
    # A proxy that is not trusted stands in front, so many clients have this address.
    shared: bool = False


def find_origin(
    peer: str, forwarded_for: str | None, trusted: Sequence[IPv4Network | IPv6Network]
) -> Origin:
    """Walk `X-Forwarded-For` from the right, for as long as trusted proxies wrote it."""
    address = _parse(peer)
    if address is None:
        # A Unix socket has no address, and only a proxy on this host can reach it.
        address = IPv4Address("127.0.0.1")
    if forwarded_for is None:
        return Origin(_counted_as(address))
    if not any(address in network for network in trusted):
        private = address.is_private or address in _SHARED_ADDRESS_SPACE
        return Origin(_counted_as(address), shared=private)
    for hop in reversed(forwarded_for.split(",")):
        client = _parse(hop[:64])
        if client is None:
            break
        address = client
        if not any(address in network for network in trusted):
            break
    return Origin(_counted_as(address))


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
