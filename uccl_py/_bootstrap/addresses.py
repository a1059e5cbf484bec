"""Chooses the IP address by which a rank reaches the others, among those that its filters allow.

Rank 0 chooses first, from what all the ranks tell it. Each then takes the address of its own that
leads to rank 0's. Since addresses can mislead, `_rails` tries the choice, and then the others.
"""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv6Address,
    IPv6Interface,
    ip_address,
    ip_interface,
)
from typing import NamedTuple

from uccl_py import _native
from uccl_py._errors import Error
from uccl_py._settings import Setting, to_overrides

# Of a host's addresses, so that a greeting stays small.
_OFFERED_MAX = 64


class HostAddress(NamedTuple):
    """An address of this host with its subnet. The udp wire prefers a lower `rank`."""

    name: str
    address: IPv4Interface | IPv6Interface
    rank: int
    allowed: bool


class Sighting(NamedTuple):
    """What rank 0 learns of a rank.

    Attributes:
        offered: the addresses that it may use, with their subnets.
        address, met_at: its own end, and the other, of its connection to rank 0 or the store.
    """

    host: str
    local_rank: int | None
    offered: Sequence[str] = ()
    address: str | None = None
    met_at: str | None = None


def host_addresses(settings: Mapping[str, Setting]) -> list[HostAddress]:
    try:
        found = _native.addresses(to_overrides(settings))
    except Error:  # Ranks can meet all the same, and opening the udp wire gives the error.
        return []
    addresses = [
        HostAddress(each["name"], ip_interface(each["address"]), each["rank"], each["allowed"])
        for each in found
    ]
    return sorted(addresses, key=lambda each: (each.rank, each.address.version))


def offer(addresses: Sequence[HostAddress]) -> list[str]:
    return [str(each.address) for each in addresses if each.allowed][:_OFFERED_MAX]


def plain(address: str) -> IPv4Address | IPv6Address:
    """Without a zone, and with IPv4 in its usual form."""
    parsed = ip_address(address.partition("%")[0])
    return getattr(parsed, "ipv4_mapped", None) or parsed


def shared_bits(address: str, other: str) -> int:
    """How long a prefix two IP addresses have in common."""
    a, b = ip_address(address), ip_address(other)
    return a.max_prefixlen - (int(a) ^ int(b)).bit_length() if a.version == b.version else 0


def route_to(host: str | None) -> tuple[str | None, str | None]:
    """This host's address on its route to another, and the other's. Nothing is sent."""
    if host is None:
        return None, None
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, to in socket.getaddrinfo(
            host.strip("[]"), 1, type=socket.SOCK_DGRAM
        ):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(to)
                return str(plain(probe.getsockname()[0])), str(plain(probe.getpeername()[0]))
    return None, None


def choose_for_root(own: Sequence[HostAddress], ranks: Sequence[Sighting]) -> str | None:
    """Loopback if every rank is on one host, else the address that most surely reaches the rest."""
    outside = [rank for rank in ranks if rank.host != ranks[0].host]
    # Ranks beside rank 0 may have come over loopback, which is no use to the rest.
    met = {rank.met_at for rank in outside or ranks}
    if outside and met.isdisjoint(str(each.address.ip) for each in own):
        met = {route_to(outside[0].address)[0]}  # They met at a third host, or through NAT.
    met_by = {each.name for each in own if str(each.address.ip) in met}
    offers = [
        [ip_interface(text).ip for text in offered]
        for offered in {tuple(rank.offered) for rank in outside}
    ]
    offers = [[ip for ip in offered if not ip.is_loopback] for offered in offers]

    def merits(each: HostAddress) -> tuple[bool, ...]:
        ip, subnet = each.address.ip, each.address.network
        return (
            ip.is_loopback != bool(outside),
            all(ip not in offered for offered in offers),  # Bridges have the same on every host.
            all(any(other.version == ip.version for other in offered) for offered in offers),
            str(ip) in met,
            each.name in met_by,
            all(any(other in subnet for other in offered) for offered in offers),
        )

    best = max((each for each in own if each.allowed), key=merits, default=None)
    return best and str(best.address.ip)


def towards(target: str | None, settings: Mapping[str, Setting]) -> list[HostAddress]:
    """The allowed addresses that could reach the target, the likeliest first."""
    if target is None:
        return []
    wanted, source = ip_address(target), route_to(target)[0]

    def merits(each: HostAddress) -> tuple[int, ...]:
        ip = each.address.ip
        return (
            ip.version == wanted.version,
            ip == wanted,
            str(ip) == source,
            wanted in each.address.network,
            -each.rank,
            shared_bits(str(ip), target),
        )

    usable = [
        each
        for each in host_addresses(settings)
        if each.allowed and each.address.ip.is_loopback == wanted.is_loopback
    ]
    return sorted(usable, key=merits, reverse=True)
