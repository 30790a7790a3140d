"""These functions read addresses, and say which of them mean this machine alone."""

import ipaddress

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def split_address(address: str) -> tuple[str, str]:
    """HOST:PORT splits into its host, without the brackets of IPv6, and its port."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), port


def ip_address(host: str) -> Address | None:
    """None for a name. An IPv4 address that is written as IPv6 counts as itself."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"
