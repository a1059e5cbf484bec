"""`uccl-bench idle`."""

import time
from typing import Annotated

import typer

from uccl_bench import flags, launch, output
from uccl_bench.commands.sweeps import DEFAULT_RANKS, OutputFile, Ranks, Wire

# For the barrier's last packets to pass, so that the engine is idle when measuring starts.
_QUIET_SECONDS = 0.1
_POSTED_RECEIVES = 64


def idle(
    seconds: Annotated[
        float, flags.seconds(least=0.01, most=1e6, help="How long to watch each state.")
    ] = 3,
    output_file: OutputFile = None,
    wire: Wire = None,
    np: Ranks = None,
) -> None:
    """Measure the CPU that an engine uses while it has nothing to move."""
    if not launch.is_rank(np):
        output.check_writable(output_file)
        raise typer.Exit(launch.relaunch(np or DEFAULT_RANKS))

    import numpy

    import uccl_py
    from uccl_bench.sweep.job import Job

    with uccl_py.Communicator.from_env(wire=wire) as communicator:
        job = Job(communicator, np)
        if job.rank == 0:
            output.check_writable(output_file)
        job.print("# uccl-bench idle", *job.describe(), "#", f"# {'state':18}  % of a core")
        shares = {}

        def measure(state: str) -> None:
            communicator.barrier()
            time.sleep(_QUIET_SECONDS)
            start, cpu = time.monotonic(), time.process_time()
            time.sleep(seconds)
            share = (time.process_time() - cpu) / (time.monotonic() - start)
            shares[state] = max(job.all_gather(share))
            job.print(f"{state:20}  {100 * shares[state]:11.3f}")

        communicator.all_reduce(numpy.ones(2**18, numpy.float32))
        measure("connected")

        endpoint = communicator.endpoint
        listener = endpoint.listen()
        handles = job.all_gather(listener.handle.hex())
        with endpoint.connect(bytes.fromhex(handles[job.rank - 1])), listener.accept() as flow:
            for _ in range(_POSTED_RECEIVES):
                flow.irecv(bytearray(2**16))
            measure("receives-posted")
        job.print("# Each figure is that of the busiest rank.")
        if job.rank == 0 and output_file is not None:
            content = {"test": "idle", "wire": job.wire, "ranks": job.ranks, "core_share": shares}
            output.write_json(output_file, job.evidence, content)
