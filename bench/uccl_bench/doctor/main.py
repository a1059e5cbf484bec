"""Runs the checks. Ranks talk through the rendezvous, so a broken rail does not stop them."""

from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import uccl_py
from uccl_bench import internals, launch
from uccl_bench.doctor import agreement, failover, host, links, probes
from uccl_bench.doctor.findings import Finding, Report, from_reason, merge

_ENGINES_AT_ONCE = 8  # Each probe is an engine, with its threads and registered memory.
_PORTS_PER_PROBE = 16  # Half of a range is for sending, and other ranks and jobs need ports too.
_HEARTBEAT_SECONDS = 5  # This is well within an all-gather's shortest timeout.
_Result = TypeVar("_Result")


def examine(paths: int, wait: float, timeout: float, prepare: Callable[[], None]) -> Report:
    """Checks this host, or the whole job. `prepare` runs first, on the rank that prints."""
    job = internals.detect_job() if launch.is_rank() else None
    if job is not None and job.world_size > 1:
        return examine_job(job, paths, wait, timeout, prepare)
    prepare()
    facts, findings = host.examine(wait)
    return Report([facts], merge([findings]))


def examine_job(
    job: internals.Job, paths: int, wait: float, timeout: float, prepare: Callable[[], None]
) -> Report:
    with internals.socket_rendezvous(job, timeout) as rendezvous, ExitStack() as stack:
        all_gather = rendezvous.all_gather_json
        if job.rank == 0:
            prepare()
        facts, findings = _with_heartbeat(partial(host.examine, wait), all_gather)
        own = _open_nics(rendezvous.placement, facts, stack, findings) if facts["wire"] else []
        hosts, offered = zip(*all_gather((facts, [each.nic for each in own])), strict=True)
        nics = [[links.Nic(*fields) for fields in each] for each in offered]

        ring = _ring(hosts, nics)

        def measure() -> tuple[list[links.Link], list[Finding]]:
            if job.rank not in ring:
                return [], []
            others = nics[ring[(ring.index(job.rank) + 1) % len(ring)]]
            return links.examine(own, others, _options(paths, wait, facts))

        measured, about_links = _with_heartbeat(measure, all_gather)
        gathered = all_gather(([*map(asdict, findings + about_links)], [*map(asdict, measured)]))

    return Report(
        list(hosts),
        merge((Finding(**each) for each in found) for found, _ in gathered)
        + agreement.examine(hosts),
        [link for _, each in gathered for link in each],
        is_printed=job.rank == 0,
    )


def _options(paths: int, wait: float, facts: dict[str, Any]) -> links.Options:
    """Lets as many engines probe at once as the memlock limit or the range of ports allows."""
    if facts["wire"] != "udp":
        unlimited = internals.memlock_limit() is None
        return links.Options(paths, wait, _ENGINES_AT_ONCE if unlimited else 1)
    ports = internals.port_range(facts["settings"])
    room = _ENGINES_AT_ONCE if ports == internals.ANY_PORT else len(ports) // _PORTS_PER_PROBE
    return links.Options(paths, wait, min(max(1, room), _ENGINES_AT_ONCE), ports)


def _with_heartbeat(work: Callable[[], _Result], all_gather: Callable[[bool], Any]) -> _Result:
    """Runs `work` while the ranks exchange heartbeats, since bad NICs can make it very slow."""
    with futures.ThreadPoolExecutor(1) as thread:
        future = thread.submit(work)
        while not all(all_gather(bool(futures.wait([future], _HEARTBEAT_SECONDS).done))):
            pass
        return future.result()


def _open_nics(
    placement: internals.Placement, facts: dict[str, Any], stack: ExitStack, findings: list[Finding]
) -> list[links.LocalNic]:
    """Starts a responder on each NIC that a rank of this host might use."""

    def open_on(name: str | None, **settings: internals.Setting) -> uccl_py.Endpoint:
        return internals.open_endpoint(placement, name, probes.own_engine(**settings))

    names: list[str | None]
    names = [*map(internals.name_and_port, internals.candidate_devices(probes.QUIET))]
    own = []
    for name in names or [None]:
        try:
            endpoint = stack.enter_context(open_on(name))
        except uccl_py.DeviceError as problem:
            findings.append(from_reason("error", "device", str(problem), "see the kernel's log"))
            continue
        device = internals.device_of(endpoint)
        short_name = failover.nic_name(device["name"], device["port"])
        nic = links.Nic(
            host=facts["name"],
            name=short_name,
            wire=device["wire"],
            address=device["address"],
            mtu=min(device["mtu"], facts["settings"]["mtu"] or device["mtu"]),
            handle=probes.Responder(endpoint).handle.hex(),
            spare=facts["spares"].get(short_name, ""),
        )
        own.append(links.LocalNic(nic, endpoint, partial(open_on, name)))
    return own


def _ring(hosts: Sequence[dict[str, Any]], nics: Sequence[Sequence[links.Nic]]) -> list[int]:
    """The ranks that each measure to the next: one for each host, or all if there is one host."""
    able = [rank for rank in range(len(hosts)) if nics[rank]]
    first: dict[object, int] = {}
    for rank in able:
        first.setdefault((hosts[rank]["id"], *(nic.address for nic in nics[rank])), rank)
    ring = list(first.values()) if len(first) > 1 else able
    return ring if len(ring) > 1 else []
