"""`uccl-bench cost`."""

from typing import Annotated

import typer

from uccl_bench import output
from uccl_bench.commands.sweeps import OutputFile

_BITS_PER_SECOND = 400e9
_PASS_NS = 1300  # the time of one chunk on `direct`, so that passes share the least work
_CHUNK_BYTES = {"direct": 65536, "ud": 3968}


def cost(
    chunks: Annotated[
        int, typer.Option(min=1000, max=10**9, metavar="N", help="Chunks in each trial.")
    ] = 500_000,
    trials: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="It shows their median.")
    ] = 9,
    output_file: OutputFile = None,
) -> None:
    """Measure the protocol's CPU time per chunk, over a wire that moves no payload."""
    from statistics import median

    from uccl_bench.sim._cluster import null_wire

    output.check_writable(output_file)
    print("# uccl-bench cost: real CPU time of sender plus receiver, on a simulated 400G link")
    print("# rules of  chunk bytes  ns/chunk  (least to most)  control/chunk  link used")
    rows = []
    for wire, chunk_bytes in _CHUNK_BYTES.items():
        runs = [
            null_wire(
                chunks,
                chunk_bytes=chunk_bytes,
                piped=wire == "direct",
                bits_per_second=_BITS_PER_SECOND,
                delay_ns=10_000,
                pass_ns=_PASS_NS,
                message_bytes=1 << 20,
            )
            for _ in range(trials)
        ]
        costs = [run["cpu_ns"] / run["chunks"] for run in runs]
        run = runs[0]
        control = run["control_packets"] / run["chunks"]
        used = run["chunks"] * chunk_bytes * 8e9 / run["virtual_ns"] / _BITS_PER_SECOND
        spread = f"({min(costs):.0f} to {max(costs):.0f})"
        times = f"{median(costs):9.0f} {spread:>16}"
        print(f"{wire:10} {chunk_bytes:12} {times} {control:14.2f} {used:10.2f}")
        rows.append(
            {
                "wire": wire,
                "chunk_bytes": chunk_bytes,
                "ns_per_chunk": costs,
                "control_per_chunk": control,
                "link_used": used,
            }
        )
    if output_file is not None:
        output.write_json(output_file, "simulated", {"test": "cost", "rows": rows})
