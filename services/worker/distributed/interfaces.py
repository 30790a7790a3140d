"""The address and the network interface on which a machine's ranks listen for those of other machines."""

import os
import socket
import sys

import psutil

from fourstroke.common.errors import StartupError
from fourstroke.common.hosts import ip_address, is_loopback

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def own_address(first_host: str, port: int) -> str:
    """This machine's, on the way to the first. Raises OSError if there is no way."""
    places = socket.getaddrinfo(first_host, port, type=socket.SOCK_DGRAM)
    family, kind, _, _, place = min(places, key=lambda each: each[0] != socket.AF_INET)
    if is_loopback(str(place[0])) and is_loopback(first_host):
        return str(place[0])
    with socket.socket(family, kind) as probe:
        probe.connect(place)  # chooses a route, and sends nothing
        address: str = probe.getsockname()[0]
    if is_loopback(address):  # Debian gives a machine's own name 127.0.1.1
        raise StartupError(
            f"Here {first_host} means {place[0]}, which no other machine can reach. "
            "Give --master-addr the first machine's address on the network."
        )
    return address


def use_interface_of(address: str) -> None:
    """Left alone, gloo goes by the host's name, and NCCL takes the first interface that it finds."""
    if is_loopback(address):
        use_loopback()
        return
    for name, held in psutil.net_if_addrs().items():
        if any(ip_address(each.address) == ip_address(address) for each in held):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # or it would be a prefix


def use_loopback() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK)
