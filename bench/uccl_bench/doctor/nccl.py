"""Whether NCCL would get the plugin, and the plugin the GPUs' memory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import uccl_py
from uccl_bench.doctor.findings import Finding, error, ok, warning
from uccl_bench.errors import BenchError
from uccl_bench.nccl import env
from uccl_bench.nccl.driver.library import Library
from uccl_bench.nccl.driver.net import Net, NetError
from uccl_py import _topology

_NAME = "UCCLpy"
_ENABLE = 'run `eval "$(uccl-bench env)"` on every host, before the job'
_GPU_MEMORY = {2: "peer memory", 4: "DMA-BUF"}  # NCCL's bits of ptrSupport


def examine(devices: Sequence[uccl_py.Device], policy: str) -> tuple[dict[str, Any], list[Finding]]:
    """Loads and starts what NCCL would: NCCL_NET_PLUGIN if that is set, and otherwise ours."""
    named, forced = os.environ.get("NCCL_NET_PLUGIN"), os.environ.get("NCCL_NET")
    facts = {"selected": False, "starts": False}
    support: list[int] = []
    try:
        net = Net(Library((named or "").partition(",")[0] or uccl_py.plugin_path()).table)
        try:
            support = [net.properties(i).fields["ptrSupport"] for i in range(net.devices())]
        finally:
            net.finalize()
    except NetError as problem:
        # Without the variable this may be a host for Python jobs, which do not need the plugin.
        reason = str(problem).rpartition("failed: ")[2].partition(". To run over")[0]
        finding = (error if named else warning)(
            "plugin",
            f"the plugin loads, but refuses to start: {reason}",
            "mend that or, to run NCCL over kernel sockets, set UCCL_PY_WIRE=udp",
        )
    except (BenchError, uccl_py.Error) as problem:
        finding = error(
            "plugin", str(problem).partition("); give")[0], f"install uccl-py here, and {_ENABLE}"
        )
    else:
        facts = {"selected": bool(named) and net.name == _NAME, "starts": net.name == _NAME}
        finding = _selection(net.name, named, forced)
    digest, about_tuner = _tuner(policy)
    about_gpus = _gpus(devices, support if facts["starts"] else [])
    return {**facts, "policy": digest}, [finding, *about_tuner, *about_gpus]


def _tuner(policy: str) -> tuple[str | None, list[Finding]]:
    """The digest of the policy that NCCL would follow."""
    if not policy:
        return None, []
    try:
        digest = f"{env.policy_digest(Path(policy)):016x}"
    except BenchError as problem:
        return None, [error("tuner", str(problem), "correct it, or unset UCCL_PY_TUNER_POLICY")]
    if "ucclpy" not in os.environ.get("NCCL_TUNER_PLUGIN", ""):
        return None, [warning("tuner", f"without the tuner, NCCL ignores {policy}", _ENABLE)]
    return digest, [ok("tuner", f"NCCL will follow {policy}")]


def _selection(loaded: str, named: str | None, forced: str | None) -> Finding:
    if loaded != _NAME:
        return warning("plugin", f"NCCL_NET_PLUGIN selects {loaded}, not {_NAME}", _ENABLE)
    if not named:
        return ok("plugin", "it starts; NCCL will use it only after `uccl-bench env`")
    if not forced:
        message = "without NCCL_NET, a host where the plugin fails would use another network"
        return warning("plugin", f"{message} in silence, and the job would hang", _ENABLE)
    if forced.lower() != _NAME.lower():
        return error("plugin", f"NCCL_NET={forced} keeps NCCL from using the plugin", _ENABLE)
    return ok("plugin", "it starts, and NCCL will use it")


def _gpus(devices: Sequence[uccl_py.Device], support: Sequence[int]) -> Iterator[Finding]:
    gpus = _topology.visible_gpus()
    if not gpus:
        yield ok("gpudirect", "no NVIDIA GPU is visible, so it is not needed")
        return
    if not devices:
        return
    paths = [device.pci_path or "" for device in devices]
    for index, gpu in enumerate(gpus):
        nearest = [devices[i].name for i in _topology.nearest_nics(gpu.bus_id, paths)]
        yield ok("topology", f"GPU {index} ({gpu.bus_id}) is nearest to {', '.join(nearest)}")

    for device, bits in zip(devices, support, strict=False):
        if ways := [way for bit, way in _GPU_MEMORY.items() if bits & bit]:
            yield ok("gpudirect", f"{device.name} reaches GPU memory by {' and '.join(ways)}")
            continue
        if device.wire == "direct":
            fix = "`sudo modprobe nvidia_peermem`, or use NVIDIA's open kernel driver for DMA-BUF"
        else:
            fix = f"use the direct wire, on an RDMA NIC; {device.wire} cannot reach GPU memory"
        yield warning("gpudirect", f"{device.name} copies GPU data through the host", fix)
