"""The checks between one host and the next, rail by rail."""

import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import uccl_py
from uccl_bench.doctor import failover, probes
from uccl_bench.doctor.findings import Finding, error, from_reason, ok, some_of, warning
from uccl_bench.internals import ANY_PORT, common_prefix_bits, nccl_variable, settings

_VERBS_MTUS = (1024, 2048, 4096)
# The Ethernet MTU that each verbs MTU needs, with RoCE's headers.
_LINK_MTU_FOR_ROCE = {1024: 1100, 2048: 2200, 4096: 4200}
# How the core sizes a packet on the udp wire: a header, and whole multiples of the alignment.
_CHUNK_ALIGN, _DATA_HEADER_BYTES, _PACKET_BYTES_MIN = 128, 46, 1024
_IP_AND_UDP_HEADER_BYTES = {4: 28, 6: 48}  # by IP version


class Nic(NamedTuple):
    """What a rank tells the others about one of its NICs."""

    host: str
    name: str
    wire: str
    address: str
    mtu: int
    handle: str
    spare: str = ""  # the NIC that would take over from it

    def __str__(self) -> str:
        return f"{self.host}/{self.name}"


class LocalNic(NamedTuple):
    nic: Nic
    endpoint: uccl_py.Endpoint
    opener: probes.Opener


@dataclass
class Link:
    """What was measured from one NIC to its counterpart. `mtu` is what both ends would use."""

    source: str
    target: str
    reachable: bool
    mtu: int
    also_reaches: list[str]
    largest_mtu: int | None = None
    path_seconds: list[float | None] = field(default_factory=list)


class Options(NamedTuple):
    paths: int  # to sample
    wait: float  # the seconds that a reply may take
    engines: int  # how many may probe at once
    ports: range = ANY_PORT  # UCCL_PY_PORT_RANGE


def examine(
    own: Sequence[LocalNic], others: Sequence[Nic], options: Options
) -> tuple[list[Link], list[Finding]]:
    """Measures each of this host's NICs against the next host's, which are `others`."""
    pairs = [(i, _counterpart(own, i, others)) for i in range(len(own))]
    crossings = [(i, j) for i, match in pairs for j in range(len(others)) if j != match]
    targets = [(own[i].endpoint, bytes.fromhex(others[j].handle)) for i, j in pairs + crossings]
    try:
        reached = dict(zip(pairs + crossings, probes.reachable(targets, options.wait), strict=True))
    except uccl_py.UsageError as problem:  # another protocol version, wire or address family
        fix = "give both hosts the same release, wire and address family"
        return [], [from_reason("error", "reach", str(problem), fix)]
    except uccl_py.Error as problem:
        return [], [_unmeasured("reach", own[0].nic.host, others[0].host, problem, options.wait)]

    links, findings = [], []
    for i, j in pairs:
        source, target = own[i].nic, others[j]
        also = [str(other) for k, other in enumerate(others) if k != j and reached[i, k]]
        link = Link(str(source), str(target), reached[i, j], min(source.mtu, target.mtu), also)
        links.append(link)
        if not link.reachable:
            findings.append(_unreachable(link, source, target))
            continue
        findings.append(ok("reach", f"{source} reaches {target}"))
        prober = probes.Prober(
            own[i].opener, bytes.fromhex(target.handle), options.wait, options.engines
        )
        check = "mtu"
        try:
            link.largest_mtu = prober.largest_mtu(_mtus(source, link.mtu))
            findings += _packets(link, source, target)
            check = "paths"
            if (mtu := link.largest_mtu) and options.paths:
                # Some NICs give every datagram the same source port, so all samples would be one.
                by_choice = settings([])["paths"] == 1
                single = all(len(each["paths"]) == 1 for each in own[i].endpoint.stats()["peers"])
                count = 1 if single and not by_choice else options.paths
                link.path_seconds = prober.sample_paths(count, mtu, own[i].endpoint, options.ports)
                findings += _paths(link, steers=not (single or by_choice))
        except uccl_py.Error as problem:
            findings.append(_unmeasured(check, link.source, link.target, problem, options.wait))
    findings += _failovers(own, others, pairs, reached, options.wait)
    if crossings and all(link.reachable for link in links):
        gaps = [f"{own[i].nic} to {others[j]}" for i, j in crossings if not reached[i, j]]
        findings.append(_rails(gaps, len(crossings)))
    return links, findings


def _failovers(
    own: Sequence[LocalNic],
    others: Sequence[Nic],
    pairs: Sequence[tuple[int, int]],
    reached: Mapping[tuple[int, int], bool],
    wait: float,
) -> Iterator[Finding]:
    """Tries each NIC's spare towards its counterpart or, on isolated rails, that one's spare."""
    positions = {each.nic.name: index for index, each in enumerate(own)}
    for i, j in pairs:
        nic, target = own[i].nic, others[j]
        if reached[i, j] and nic.spare in positions:
            ends = [j, *(k for k, other in enumerate(others) if other.name == target.spare)]
            handle = next(
                (others[k].handle for k in ends if reached[positions[nic.spare], k]), None
            )
            spare = str(own[positions[nic.spare]].nic)
            yield failover.examine_link(own[i].opener, str(nic), spare, str(target), handle, wait)


def _unmeasured(check: str, source: str, target: str, problem: Exception, wait: float) -> Finding:
    failed = f"the way from {source} to {target} could not be measured"
    if isinstance(problem, TimeoutError):
        timeout = probes.TIMEOUT_FACTOR * wait
        return error(
            check,
            f"{failed}: it answered, and then a message took over {timeout:g} s",
            "if a host is very busy, raise --wait; otherwise check that the switches pass the "
            "job's traffic class, and see both kernels' logs",
        )
    return from_reason("error", check, f"{failed}: {problem}", "see both kernels' logs")


def _counterpart(own: Sequence[LocalNic], index: int, others: Sequence[Nic]) -> int:
    """Pairs NICs by position, as jobs do; if the counts differ, by name and then by address."""
    if len(own) == len(others):
        return index
    name, address = own[index].nic.name, own[index].nic.address
    return max(
        range(len(others)),
        key=lambda j: (others[j].name == name, common_prefix_bits(others[j].address, address)),
    )


def _mtus(nic: Nic, most: int) -> list[int]:
    """The MTUs worth probing: the least one for each size of packet, up to `most`."""
    if nic.wire != "udp":
        return [mtu for mtu in _VERBS_MTUS if mtu <= most]
    headers = _IP_AND_UDP_HEADER_BYTES[ipaddress.ip_address(nic.address).version]
    least = headers + _PACKET_BYTES_MIN
    return [least, *range(least + _DATA_HEADER_BYTES, most - _CHUNK_ALIGN + 1, _CHUNK_ALIGN), most]


def _unreachable(link: Link, source: Nic, target: Nic) -> Finding:
    message = f"{source} ({source.address}) cannot reach {target} ({target.address})"
    if link.also_reaches:
        return error(
            "reach",
            f"{message}, but reaches {some_of(link.also_reaches)}",
            "cable each host's NICs to the rails in the same order, or mend that NIC's link",
        )
    return error(
        "reach",
        message,
        f"try `ping -I {source.address} {target.address}`; check routes, firewalls and the GID or "
        "partition key at both ends, or leave the NIC out with UCCL_PY_HCA or UCCL_PY_IFNAME",
    )


def _packets(link: Link, source: Nic, target: Nic) -> Iterator[Finding]:
    way = f"from {source} to {target}"
    if source.mtu != target.mtu:
        yield warning(
            "mtu",
            f"{source} has an MTU of {source.mtu} and {target} of {target.mtu}",
            "give the NICs of a rail the same MTU; until then both use the smaller",
        )
    needed = link.mtu if source.wire == "udp" else _LINK_MTU_FOR_ROCE[link.mtu]
    fix = f"raise the MTU of the switches between them to at least {needed}"
    if link.largest_mtu is None:
        yield error("mtu", f"small packets pass {way}, but none of 1024 bytes", fix)
    elif link.largest_mtu < link.mtu:
        yield error(
            "mtu",
            f"packets {way} arrive at an MTU of {link.largest_mtu}, but not at their {link.mtu}",
            f"{fix}, or set UCCL_PY_MTU={link.largest_mtu} on every host",
        )
    else:
        yield ok("mtu", f"full packets, at an MTU of {link.mtu}, pass {way}")


def _paths(link: Link, steers: bool) -> Iterator[Finding]:
    times = link.path_seconds
    sampled = f"of {len(times)} sampled paths from {link.source} to {link.target}"
    effect = "jobs steer round them, with less bandwidth" if steers else "a job here has only one"
    dead, slow = times.count(None), probes.slowdowns(times)
    if dead:
        yield warning(
            "paths",
            f"{dead} {sampled} are dead; {effect}",
            "look for a switch or uplink between them that is down, or has a smaller MTU",
        )
    if slow:
        yield warning(
            "paths",
            f"{len(slow)} {sampled} are up to {max(slow):.0f} times slower than the rest; {effect}",
            "look for an uplink between them that is congested, has errors or has a lower speed",
        )
    if not dead and not slow:
        yield ok("paths", f"none {sampled} is dead or slow")


def _rails(gaps: Sequence[str], crossings: int) -> Finding:
    if not gaps:
        return ok("rails", "every NIC reaches every NIC of the next host")
    state = "the rails do not reach each other"
    if len(gaps) < crossings:
        state = f"some rails do not reach others ({some_of(gaps)})"
    if (nccl_variable("NCCL_CROSS_NIC") or "").strip() == "0":
        return ok("rails", f"{state}, and NCCL_CROSS_NIC=0 allows for it")
    return warning(
        "rails",
        f"{state}, so a connection between them fails",
        "set NCCL_CROSS_NIC=0, or route between the rails",
    )
