"""Which NIC would take over from which, and a trial in which it does.

A trial has an engine of its own give up its first port, so no link or other job is disturbed.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import uccl_py
from uccl_bench import internals, units
from uccl_bench.doctor import probes
from uccl_bench.doctor.findings import Finding, ok, warning


def nic_name(name: str, port: int) -> str:
    return name if port == 1 else f"{name}:{port}"


def examine_host(
    usable: Sequence[uccl_py.Device], settings: Mapping[str, Any], wait: float
) -> tuple[dict[str, str], list[Finding]]:
    """Returns each NIC's nearest spare, and what a trial within this host showed."""
    if not settings["failover"]:
        return {}, [ok("failover", "it is off, so a dead port fails a job")]
    if len(usable) < 2:
        return {}, [ok("failover", "there is no second NIC, so a dead port fails a job")]
    spares: dict[str, str] = {}
    findings: list[Finding] = []
    for device in usable:
        name = nic_name(device.name, device.port)
        try:
            findings += _try_within_host(name, device, spares, wait)
        except uccl_py.Error as problem:
            findings.append(_failed(name, spares.get(name, "a spare"), "within this host", problem))
    return spares, findings


def _try_within_host(
    name: str, device: uccl_py.Device, spares: dict[str, str], wait: float
) -> Iterator[Finding]:
    settings = probes.own_engine(failover=True)
    with uccl_py.Endpoint(None, f"{device.name}:{device.port}", **settings) as endpoint:
        others = endpoint.stats()["ports"][1:]
        if not others:
            yield _no_spare(name, device)
            return
        spares[name] = nic_name(others[0]["device"], others[0]["port"])
        spare = f"{others[0]['device']}:{others[0]['port']}"
        with uccl_py.Endpoint(None, spare, **probes.own_engine(paths=1)) as other:
            probes.takes_over(endpoint, probes.Responder(other).handle, wait)
    then = "".join(f", and then {nic_name(each['device'], each['port'])}" for each in others[1:])
    yield ok("failover", f"{spares[name]} would take over from {name}{then}")


def _no_spare(name: str, device: uccl_py.Device) -> Finding:
    if device.interface == "lo":
        return ok("failover", f"{name} needs no spare")
    fix = "give another NIC the same address family, and at least its MTU and GPUDirect"
    if device.wire != "udp" and internals.memlock_limit() is not None:
        fix = "lift the memlock limit, with `ulimit -l unlimited`"
    return warning("failover", f"no other NIC would take over from {name}", fix)


def examine_link(
    opener: probes.Opener, name: str, spare: str, target: str, handle: str | None, wait: float
) -> Finding:
    """Tries `spare` in the place of `name`, towards a responder that it is known to reach."""
    if handle is None:
        return warning(
            "failover",
            f"{spare} would take over from {name}, but reaches neither {target} nor its spare",
            "route between the rails, or give the hosts the same NICs in the same order",
        )
    try:
        with opener(failover=True) as endpoint:
            seconds = probes.takes_over(endpoint, bytes.fromhex(handle), wait)
    except uccl_py.Error as problem:
        return _failed(name, spare, f"towards {target}", problem)
    pause = units.format_seconds(float(f"{seconds:.2g}"))
    return ok("failover", f"{spare} took over from {name} towards {target}, within {pause}")


def _failed(name: str, spare: str, where: str, problem: Exception) -> Finding:
    return warning(
        "failover",
        f"{spare} did not take over from {name} {where}: {problem}",
        "check that NIC's link and routes, or leave it out with UCCL_PY_HCA or UCCL_PY_IFNAME",
    )
