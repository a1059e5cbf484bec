"""One rank of `uccl-bench plugin`. Its rendezvous uses TCP, never a library under test."""

import os
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uccl_py
from uccl_bench import internals, machine, output
from uccl_bench.errors import FAILED, UsageError
from uccl_bench.nccl.proxy_emulator import benchmark, report
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.connections import AllGather
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.traffic import Protocol

_TRIAL_SECONDS = 0.1  # what a trial lasts unless -n is given
_RENDEZVOUS_SECONDS = 300.0  # a launcher may be slow to start the last rank
_RDMA_DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Arguments:
    """The command's flags, checked."""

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


def open_libraries(args: Arguments) -> list[Library]:
    source = str(uccl_py.plugin_path()) if args.library is None else args.library
    libraries = [Library(source, args.table)]
    if args.baseline is not None:
        libraries.append(Library(args.baseline))
    return libraries


def _choose_wire(args: Arguments, rank: int) -> None:
    """Chooses udp, with a notice, if there is no RDMA device. The plugin itself never would."""
    if args.wire is not None:
        os.environ["UCCL_PY_WIRE"] = args.wire
    automatic = os.environ.get("UCCL_PY_WIRE", "").strip().lower() in ("", "auto")
    if automatic and not any(_RDMA_DEVICES.glob("*")):
        os.environ["UCCL_PY_WIRE"] = "udp"
        if rank == 0 and args.library is None:
            print("uccl-bench: there is no RDMA device, so the plugin uses udp", file=sys.stderr)


def _evidence(device: str, hosts: int) -> str:
    name = device.removeprefix("ucclpy-").partition(":")[0]
    return machine.evidence(name if (_RDMA_DEVICES / name).exists() else None, hosts)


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


def run_rank(args: Arguments) -> int:
    job = internals.detect_job()
    check_ranks(job.world_size, args.ranks)
    _choose_wire(args, job.rank)
    with ExitStack() as stack:
        timeout = max(_RENDEZVOUS_SECONDS, args.timeout)
        rendezvous = stack.enter_context(internals.socket_rendezvous(job, timeout))
        gather = rendezvous.all_gather_json
        if any(other != args.traffic() for other in gather(args.traffic())):
            raise UsageError("the ranks were given different options; give them all the same")
        if job.rank == 0:
            output.check_writable(args.output_file)
        libraries = open_libraries(args)
        communicators = [
            stack.enter_context(
                Communicator(
                    library.table,
                    job.rank,
                    gather,
                    device=args.device if library is libraries[0] else None,
                    local_rank=rendezvous.placement.local_rank,
                    timeout=args.timeout,
                )
            )
            for library in libraries
        ]
        transports = [
            _describe(*pair, gather) for pair in zip(libraries, communicators, strict=True)
        ]
        table = report.Report(transports, printing=job.rank == 0)
        protocol = None if args.protocol == "auto" else Protocol[args.protocol.upper()]
        for case in benchmark.cases(
            args.patterns, args.sizes, protocol, args.channels, job.rank, job.world_size
        ):
            table.add(
                benchmark.measure(
                    communicators, case, gather, args.trials, _TRIAL_SECONDS, args.rounds
                )
            )
        table.finish()
        if job.rank == 0 and args.output_file is not None:
            content = {"test": "plugin", "channels": args.channels, **table.to_json()}
            output.write_json(args.output_file, transports[0]["evidence"], content)
        gather(None)  # so that rank 0 has finished writing before any rank exits with a failure
    return FAILED if table.wrong else 0
