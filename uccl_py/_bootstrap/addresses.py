"""Chooses the IP address by which a rank reaches the others, among those that its settings allow.

Rank 0 chooses first, from every rank's `RankInfo`. Each other rank then takes the address of its
own that leads to rank 0's. Addresses can mislead, so `rails` tests the choice afterwards.
"""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface
from typing import NamedTuple

from uccl_py import _native
from uccl_py._errors import Error
from uccl_py._settings import Setting, to_overrides

# A rank offers at most this many of its addresses, so that its hello stays small.
_OFFERED_MAX = 64


class HostAddress(NamedTuple):
    """An address of this host with its subnet. The udp wire prefers a lower `priority`."""

    name: str
    address: IPv4Interface | IPv6Interface
    priority: int
    allowed: bool


class RankInfo(NamedTuple):
    """What rank 0 learns about each rank at the rendezvous.

    Attributes:
        host: its `host_id`.
        offered: the addresses that it may use, with their subnets.
        source, destination: the IP addresses of its connection to rank 0, or to the store.
    """

    host: str
    local_rank: int | None
    offered: Sequence[str] = ()
    source: str | None = None
    destination: str | None = None


def host_addresses(settings: Mapping[str, Setting]) -> list[HostAddress]:
    """Every address of this host, in the order that the udp wire prefers."""
    try:
        found = _native.addresses(to_overrides(settings))
    except Error:  # The rendezvous works without them, and the udp wire reports the error.
        return []
    addresses = [
        HostAddress(each["name"], ip_interface(each["address"]), each["priority"], each["allowed"])
        for each in found
    ]
    return sorted(addresses, key=lambda each: (each.priority, each.address.version))


def offered_addresses(addresses: Sequence[HostAddress]) -> list[str]:
    return [str(each.address) for each in addresses if each.allowed][:_OFFERED_MAX]


def plain_ip(address: str) -> str:
    """Drops an address's IPv6 zone, and turns an IPv4-mapped one into IPv4."""
    parsed = ip_address(address.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def common_prefix_bits(address: str, other: str) -> int:
    a, b = ip_address(address), ip_address(other)
    return a.max_prefixlen - (int(a) ^ int(b)).bit_length() if a.version == b.version else 0


def route_to(host: str | None) -> tuple[str | None, str | None]:
    """The source and destination addresses of the kernel's route to `host`. Nothing is sent."""
    if host is None:
        return None, None
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, to in socket.getaddrinfo(
            host.strip("[]"), 1, type=socket.SOCK_DGRAM
        ):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(to)
                return plain_ip(probe.getsockname()[0]), plain_ip(probe.getpeername()[0])
    return None, None


def root_address(own: Sequence[HostAddress], ranks: Sequence[RankInfo]) -> str | None:
    """Picks loopback if all ranks share a host, and else the address likeliest to reach them."""
    remote = [rank for rank in ranks if rank.host != ranks[0].host]
    # Ranks on rank 0's host may have dialled loopback, which is of no use to remote ranks.
    dialled = {rank.destination for rank in remote or ranks}
    if remote and dialled.isdisjoint(str(each.address.ip) for each in own):
        # The ranks dialled a store on a third host, or came through NAT.
        dialled = {route_to(remote[0].source)[0]}
    dialled_interfaces = {each.name for each in own if str(each.address.ip) in dialled}
    offers = [
        [ip_interface(text).ip for text in offered]
        for offered in {tuple(rank.offered) for rank in remote}
    ]
    offers = [[ip for ip in offered if not ip.is_loopback] for offered in offers]

    def score(each: HostAddress) -> tuple[bool, ...]:
        ip, subnet = each.address.ip, each.address.network
        return (
            ip.is_loopback != bool(remote),
            # An address that another host has too is a local bridge's, such as Docker's.
            all(ip not in offered for offered in offers),
            all(any(other.version == ip.version for other in offered) for offered in offers),
            str(ip) in dialled,
            each.name in dialled_interfaces,
            all(any(other in subnet for other in offered) for offered in offers),
        )

    best = max((each for each in own if each.allowed), key=score, default=None)
    return best and str(best.address.ip)


def addresses_towards(target: str | None, settings: Mapping[str, Setting]) -> list[HostAddress]:
    """The allowed addresses that could reach the target, the likeliest first."""
    if target is None:
        return []
    wanted, source = ip_address(target), route_to(target)[0]

    def score(each: HostAddress) -> tuple[int, ...]:
        ip = each.address.ip
        return (
            ip.version == wanted.version,
            ip == wanted,
            str(ip) == source,
            wanted in each.address.network,
            -each.priority,
            common_prefix_bits(str(ip), target),
        )

    usable = [
        each
        for each in host_addresses(settings)
        if each.allowed and each.address.ip.is_loopback == wanted.is_loopback
    ]
    return sorted(usable, key=score, reverse=True)
