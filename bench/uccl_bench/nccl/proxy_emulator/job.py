"""One rank of `uccl-bench plugin`. Ranks meet over TCP, never through a library under test."""

import os
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uccl_py
from uccl_bench import internals, output
from uccl_bench.errors import FAILED, UsageError
from uccl_bench.nccl.proxy_emulator import benchmark, report
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.connections import AllGather
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.traffic import Protocol

TRIAL_SECONDS = 0.1

_RENDEZVOUS_SECONDS = 300.0
_RDMA_DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Request:
    library: str | None
    baseline: str | None
    patterns: list[str]
    sizes: list[int]
    protocol: str
    channels: int
    rounds: int | None
    trials: int
    table: int | None
    device: int | None
    timeout: float
    wire: str | None
    ranks: int | None
    output_file: Path | None

    def traffic(self) -> list[Any]:
        """What all ranks must agree on."""
        shape = [self.patterns, self.sizes, self.protocol, self.channels, self.rounds, self.trials]
        return [*shape, self.baseline is None]


def check_ranks(ranks: int, requested: int | None = None) -> None:
    if ranks < 2:
        raise UsageError("a network needs at least 2 ranks")
    if requested not in (None, ranks):
        raise UsageError(
            f"--np {requested} starts local ranks, but a launcher has already started {ranks}; "
            "leave it out"
        )


def open_libraries(request: Request) -> list[Library]:
    source = str(uccl_py.plugin_path()) if request.library is None else request.library
    libraries = [Library(source, request.table)]
    if request.baseline is not None:
        libraries.append(Library(request.baseline))
    return libraries


def _choose_wire(request: Request, rank: int) -> None:
    """The plugin takes udp only when told to. A benchmark may, if it says so."""
    if request.wire is not None:
        os.environ["UCCL_PY_WIRE"] = request.wire
    automatic = os.environ.get("UCCL_PY_WIRE", "").strip().lower() in ("", "auto")
    if automatic and not any(_RDMA_DEVICES.glob("*")):
        os.environ["UCCL_PY_WIRE"] = "udp"
        if rank == 0 and request.library is None:
            print("uccl-bench: there is no RDMA device, so the plugin uses udp", file=sys.stderr)


def _evidence(device: str, hosts: int) -> str:
    folder = _RDMA_DEVICES / device.removeprefix("ucclpy-").partition(":")[0]
    if device and folder.exists():
        # Only a software device has a parent interface.
        return "Soft-RoCE" if (folder / "parent").exists() else "hardware"
    if hosts == 1:
        return "loopback"
    return "lab" if "UCCL_BENCH_LAB" in os.environ else "hardware"


def _describe(library: Library, communicator: Communicator, gather: AllGather) -> dict[str, Any]:
    device = communicator.net.properties(communicator.device).fields["name"] or ""
    ranks = gather({"host": socket.gethostname(), "device": device})
    return {
        "name": communicator.net.name,
        "library": library.origin,
        "table": library.table.version,
        "evidence": _evidence(device, len({rank["host"] for rank in ranks})),
        "ranks": ranks,
    }


def run_rank(request: Request) -> int:
    job = internals.detect_job()
    check_ranks(job.world_size, request.ranks)
    _choose_wire(request, job.rank)
    with ExitStack() as stack:
        timeout = max(_RENDEZVOUS_SECONDS, request.timeout)
        rendezvous = stack.enter_context(internals.socket_rendezvous(job, timeout))
        gather = rendezvous.all_gather_json
        if any(other != request.traffic() for other in gather(request.traffic())):
            raise UsageError("the ranks were given different options; give them all the same")
        if job.rank == 0:
            output.check_writable(request.output_file)
        libraries = open_libraries(request)
        communicators = [
            stack.enter_context(
                Communicator(
                    library.table,
                    job.rank,
                    gather,
                    device=request.device if library is libraries[0] else None,
                    local_rank=rendezvous.placement.local_rank,
                    timeout=request.timeout,
                )
            )
            for library in libraries
        ]
        transports = [
            _describe(*pair, gather) for pair in zip(libraries, communicators, strict=True)
        ]
        table = report.Report(transports, printing=job.rank == 0)
        protocol = None if request.protocol == "auto" else Protocol[request.protocol.upper()]
        for case in benchmark.cases(
            request.patterns, request.sizes, protocol, request.channels, job.rank, job.world_size
        ):
            table.add(
                benchmark.measure(
                    communicators, case, gather, request.trials, TRIAL_SECONDS, request.rounds
                )
            )
        table.finish()
        if job.rank == 0 and request.output_file is not None:
            content = {"test": "plugin", "channels": request.channels, **table.to_json()}
            output.write_json(request.output_file, transports[0]["evidence"], content)
        gather(None)  # so that rank 0 has finished writing before any rank exits with a failure
    return FAILED if table.wrong else 0
