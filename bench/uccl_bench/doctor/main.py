"""Runs the checks. Ranks talk over the network by which they met, not over the rails."""

import json
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import uccl_py
from uccl_bench import launch
from uccl_bench.doctor import agreement, host, links, probes
from uccl_bench.doctor.findings import Finding, Report, from_reason, merge
from uccl_py._bootstrap import launchers as _launchers
from uccl_py._bootstrap import placement as _placement
from uccl_py._bootstrap import ports as _ports
from uccl_py._bootstrap import rendezvous as _rendezvous
from uccl_py._bootstrap.job import Job
from uccl_py._settings import Setting

_ENGINES_AT_ONCE = 8
_PORTS_PER_PROBE = 16  # half a range is for sending, and other ranks and jobs need some too
_HEARTBEAT_SECONDS = 5
_Result = TypeVar("_Result")


def examine(paths: int, wait: float, timeout: float, prepare: Callable[[], None]) -> Report:
    """`prepare` runs first, on the rank that prints."""
    job = _launchers.detect() if launch.is_rank() else None
    if job is not None and job.world_size > 1:
        return examine_job(job, paths, wait, timeout, prepare)
    prepare()
    facts, findings = host.examine(wait)
    return Report([facts], merge([findings]))


def examine_job(
    job: Job, paths: int, wait: float, timeout: float, prepare: Callable[[], None]
) -> Report:
    with _rendezvous.meet(job, timeout) as meeting, ExitStack() as stack:

        def share(value: Any) -> list[Any]:
            return [json.loads(part) for part in meeting.exchange(json.dumps(value).encode())]

        if job.rank == 0:
            prepare()
        facts, findings = _patiently(partial(host.examine, wait), share)
        own = _open_nics(meeting.place, facts, stack, findings) if facts["wire"] else []
        hosts, offered = zip(*share((facts, [each.nic for each in own])), strict=True)
        nics = [[links.Nic(*fields) for fields in each] for each in offered]

        measured: list[links.Link] = []
        ring = _ring(hosts, nics)
        if job.rank in ring:
            others = nics[ring[(ring.index(job.rank) + 1) % len(ring)]]
            options = _options(paths, wait, facts)
            measured, about_links = _patiently(partial(links.examine, own, others, options), share)
            findings += about_links
        else:
            _patiently(lambda: None, share)
        shared = share(([asdict(each) for each in findings], [asdict(each) for each in measured]))

    return Report(
        list(hosts),
        merge((Finding(**each) for each in found) for found, _ in shared)
        + agreement.examine(hosts),
        [link for _, each in shared for link in each],
        prints=job.rank == 0,
    )


def _options(paths: int, wait: float, facts: dict[str, Any]) -> links.Options:
    """As many engines probe at once as locked memory or the range of ports has room for."""
    if facts["wire"] != "udp":
        return links.Options(paths, wait, _ENGINES_AT_ONCE if host.has_ample_memlock() else 1)
    ports = _ports.port_range(facts["settings"])
    room = _ENGINES_AT_ONCE if ports == _ports.ANY_PORT else max(1, len(ports) // _PORTS_PER_PROBE)
    return links.Options(paths, wait, min(room, _ENGINES_AT_ONCE), ports)


def _patiently(work: Callable[[], _Result], share: Callable[[bool], list[bool]]) -> _Result:
    """Does the work while telling the others so, since many bad NICs can outlast any timeout."""
    with futures.ThreadPoolExecutor(1) as thread:
        future = thread.submit(work)
        while not all(share(bool(futures.wait([future], _HEARTBEAT_SECONDS).done))):
            pass
        return future.result()


def _open_nics(
    place: _placement.Place, facts: dict[str, Any], stack: ExitStack, findings: list[Finding]
) -> list[links.LocalNic]:
    """Starts answering on each NIC that a rank here might take."""

    def open_on(label: str | None, **settings: Setting) -> uccl_py.Endpoint:
        return _placement.open_endpoint(place, label, probes.own_engine(**settings))

    labels: list[str | None]
    labels = [f"{each['name']}:{each['port']}" for each in _placement.choices(probes.QUIET)]
    own = []
    for label in labels or [None]:
        try:
            endpoint = stack.enter_context(open_on(label))
        except uccl_py.DeviceError as problem:
            findings.append(from_reason("error", "device", str(problem), "see the kernel's log"))
            continue
        device = endpoint._native.device
        nic = links.Nic(
            host=facts["name"],
            name=device["name"] + (f":{device['port']}" if device["port"] > 1 else ""),
            wire=device["wire"],
            address=device["address"],
            mtu=min(device["mtu"], facts["settings"]["mtu"] or device["mtu"]),
            handle=probes.Responder(endpoint).handle.hex(),
        )
        own.append(links.LocalNic(nic, endpoint, partial(open_on, label)))
    return own


def _ring(hosts: Sequence[dict[str, Any]], nics: Sequence[Sequence[links.Nic]]) -> list[int]:
    """The ranks that measure, each to the next: one of each host, unless there is only one host."""
    able = [rank for rank in range(len(hosts)) if nics[rank]]
    first: dict[object, int] = {}
    for rank in able:
        first.setdefault((hosts[rank]["id"], *(nic.address for nic in nics[rank])), rank)
    ring = list(first.values()) if len(first) > 1 else able
    return ring if len(ring) > 1 else []
