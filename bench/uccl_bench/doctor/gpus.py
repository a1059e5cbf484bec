"""Checks GPUDirect, by moving data to and from GPU memory through the plugin, as NCCL would.

Registering the memory is no proof: with PCIe ACS or an IOMMU in the way, only the DMA fails.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

import uccl_py
from uccl_bench import internals
from uccl_bench.doctor.cuda import NO_DEVICE, CudaError, Driver
from uccl_bench.doctor.findings import Finding, error, ok, warning
from uccl_bench.doctor.probes import TIMEOUT_FACTOR
from uccl_bench.errors import BenchError
from uccl_bench.nccl.proxy_emulator.memory import Memory
from uccl_bench.nccl.proxy_emulator.net import CUDA, DMABUF, HOST, Buffer, Handle, Net, NetError

_ALLOCATION_BYTES = 2 << 20  # a whole GPU page, so that it can be exported as a DMA-BUF
_MESSAGE_BYTES = 256 << 10
_POLL_SECONDS = 0.001
_ENABLE_FIX = "`sudo modprobe nvidia_peermem`, or use NVIDIA's open kernel driver for DMA-BUF"
_AVOID_FIX = "until then, set NCCL_NET_GDR_LEVEL=LOC and UCCL_PY_GPU_DIRECT=off"
_Value = TypeVar("_Value")


def examine(
    net: Net, devices: Sequence[uccl_py.Device], gpu_direct: bool, wait: float
) -> Iterator[Finding]:
    """Tries each GPU with its nearest NICs. `devices` are the plugin's, in its order."""
    try:
        cuda = Driver()
        gpus = cuda.bus_ids()
    except (OSError, CudaError) as problem:
        absent = isinstance(problem, OSError) or problem.code == NO_DEVICE
        if internals.visible_gpus() or not absent:
            fix = "see `nvidia-smi`; a container needs NVIDIA's container toolkit"
            yield warning("gpudirect", f"CUDA does not start, so it was not tried: {problem}", fix)
            return
        gpus = []
    if not gpus:
        yield ok("gpudirect", "no NVIDIA GPU is visible, so it is not needed")
        return

    level = (internals.nccl_variable("NCCL_NET_GDR_LEVEL") or "").strip().upper()
    # UCCL_PY_GPU_DIRECT turns it off for the Python API, and NCCL_NET_GDR_LEVEL for NCCL.
    turned_off = not gpu_direct and level in ("LOC", "0")
    if turned_off:
        yield ok("gpudirect", "it is turned off, so GPU data is copied through the host")
    paths = [device.pci_path or "" for device in devices]
    found: list[Finding] = []
    for ordinal, bus_id in enumerate(gpus):
        nearest = internals.nearest_nics(bus_id, paths)
        if any(paths):
            names = ", ".join(devices[index].name for index in nearest)
            yield ok("topology", f"GPU {ordinal} ({bus_id}) is nearest to {names}")
        for index in () if turned_off else nearest:
            found += _examine_pair(net, index, devices[index], cuda, ordinal, TIMEOUT_FACTOR * wait)
    yield from found
    if (turned_off or any(each.level != "ok" for each in found)) and _forces_ll128():
        yield warning(
            "ll128",
            "NCCL_PROTO turns LL128 on, which can give wrong values without GPUDirect",
            "unset NCCL_PROTO, or leave LL128 out of it",
        )


def _forces_ll128() -> bool:
    """NCCL_PROTO has lists such as `LL,Simple;allreduce:^LL`. A ^ turns on all but those named."""
    for entry in filter(None, (internals.nccl_variable("NCCL_PROTO") or "").upper().split(";")):
        names = entry.rpartition(":")[2]
        if ("LL128" in names.removeprefix("^").split(",")) != names.startswith("^"):
            return True
    return False


def _examine_pair(
    net: Net, index: int, device: uccl_py.Device, cuda: Driver, ordinal: int, seconds: float
) -> Iterator[Finding]:
    support = net.properties(index).fields["ptrSupport"]
    staged = f"{device.name} copies GPU data through the host"
    if device.wire != "direct":
        fix = f"use the direct wire, on an RDMA NIC; {device.wire} cannot reach GPU memory"
        yield warning("gpudirect", staged, fix)
        return
    if not support & (CUDA | DMABUF):
        yield warning("gpudirect", staged, _ENABLE_FIX)
        return

    memory = f"the memory of GPU {ordinal}"
    try:
        with ExitStack() as stack:
            address = stack.enter_context(cuda.memory(ordinal, _ALLOCATION_BYTES))
            # The ways to register the memory, in NCCL's order, each with its file descriptor.
            ways = {}
            if support & DMABUF:
                with suppress(CudaError):  # NCCL too learns by trying whether a GPU has DMA-BUF.
                    ways["DMA-BUF"] = stack.enter_context(cuda.dmabuf(address, _ALLOCATION_BYTES))
            if support & CUDA:
                ways["peer memory"] = -1
            if not ways:
                yield warning("gpudirect", f"{staged}: GPU {ordinal} gives no DMA-BUF", _ENABLE_FIX)
                return
            way = _write_and_read(net, index, cuda, address, ways, seconds)
    except CudaError as problem:
        fix = "see `nvidia-smi`: it may be full, or reserved for another process"
        yield warning("gpudirect", f"{memory} could not be tried: {problem}", fix)
    except _RegistrationError as problem:
        message = f"{device.name} cannot register {memory}: {problem}"
        yield error("gpudirect", message, f"{_ENABLE_FIX}; {_AVOID_FIX}")
    except BenchError as problem:
        fix = f"turn PCIe ACS off, and the IOMMU off or to passthrough (iommu=pt); {_AVOID_FIX}"
        yield error("gpudirect", f"{device.name} fails to reach {memory}: {problem}", fix)
    else:
        yield ok("gpudirect", f"{device.name} wrote and read {memory}, by {way}")
        if way != "DMA-BUF" and _expands_segments():
            yield warning(
                "gpudirect",
                f"{device.name} has no DMA-BUF, which PyTorch's expandable_segments need, so "
                "most large tensors of the Python API are copied through the host",
                "use NVIDIA's open kernel driver, or turn expandable_segments off",
            )


def _expands_segments() -> bool:
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    return any(re.search(r"expandable_segments\s*:\s*True", os.getenv(n, "")) for n in names)


class _RegistrationError(BenchError):
    """The NIC would not register the memory."""


def _write_and_read(
    net: Net, index: int, cuda: Driver, address: int, ways: dict[str, int], seconds: float
) -> str:
    """Has a NIC write to GPU memory and then read it. Returns the way that registered it."""
    deadline = time.monotonic() + seconds

    def poll_until(poll: Callable[[], _Value | None]) -> _Value:
        while not (value := poll()):
            if time.monotonic() > deadline:
                raise BenchError(f"a transfer to itself did not finish in {seconds:g} s")
            time.sleep(_POLL_SECONDS)
        return value

    def move(source: Buffer, target: Buffer) -> None:
        received = poll_until(lambda: net.irecv(receiver, [target]))
        sent = poll_until(lambda: net.isend(sender, source))
        poll_until(lambda: net.test(sent))
        poll_until(lambda: net.test(received))

    def register(start: int, kind: int, file: int = -1) -> Buffer:
        handle = net.register(receiver, start, _ALLOCATION_BYTES, kind, file)
        stack.callback(net.deregister, receiver, handle)
        return Buffer(start, _MESSAGE_BYTES, 0, handle)  # The MR serves every connection.

    with ExitStack() as stack:
        host = stack.enter_context(closing(Memory(_ALLOCATION_BYTES)))
        listener, content = net.listen(index)
        stack.callback(net.close_listen, listener)
        handle = Handle(content)
        sender = poll_until(lambda: net.connect(handle, index))
        stack.callback(net.close_send, sender)
        receiver = poll_until(lambda: net.accept(listener))
        stack.callback(net.close_recv, receiver)

        on_host = register(host.address, HOST)
        refusals = []
        for way, file in ways.items():
            try:
                on_gpu = register(address, CUDA, file)
                break
            except NetError as problem:
                refusals.append(f"by {way}, {problem}")
        else:
            raise _RegistrationError("; ".join(refusals))

        host.bytes[:_MESSAGE_BYTES] = pattern = os.urandom(_MESSAGE_BYTES)
        move(on_host, on_gpu)
        if flush := net.iflush(receiver, [on_gpu]):
            poll_until(lambda: net.test(flush))
        if cuda.read(address, _MESSAGE_BYTES) != pattern:
            raise BenchError("what it wrote did not arrive there")
        host.bytes[:_MESSAGE_BYTES] = bytes(_MESSAGE_BYTES)
        move(on_gpu, on_host)
        if host.bytes[:_MESSAGE_BYTES] != pattern:
            raise BenchError("it read other bytes than the GPU holds")
    return way
