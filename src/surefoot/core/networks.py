"""Lists of addresses and networks, as people write them."""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, ip_network

Network = IPv4Network | IPv6Network


def parse_networks(value: str | Iterable[object] | None) -> tuple[Network, ...]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value or ()
    try:
        return tuple(_unmapped(ip_network(str(name).strip(), strict=False)) for name in names)
    except (ValueError, TypeError):
        raise ValueError("list addresses or networks, such as 10.0.0.0/8,::1") from None


def _unmapped(network: Network) -> Network:
    mapped = getattr(network.network_address, "ipv4_mapped", None)
    return IPv4Network((mapped, network.prefixlen - 96)) if mapped else network
