"""Output laid out as each release of nccl-tests lays it out."""

# The releases at which the layout changed.
RELEASES = [
    (2, 0, 0),  # each program has its own columns, and `error` is the largest difference
    (2, 10, 0),  # a wider type
    (2, 13, 0),  # the same columns for all, with `#wrong`; a blank where nothing is reduced
    (2, 13, 4),  # `none` for that blank, and groups
    (2, 14, 1),  # whole PCI addresses
    (2, 16, 7),  # the program's name
    (2, 17, 3),  # numbers cut to their columns
    (2, 17, 4),  # versions
    (2, 17, 6),  # -S
    (2, 18, 2),  # -u in the header
    (2, 19, 2),  # -I
]
# Whether each reduces, has a root, and gives each rank a block of the size.
PROGRAMS = {
    "all_reduce": (True, False, False),
    "all_gather": (False, False, True),
    "reduce_scatter": (True, False, True),
    "broadcast": (False, True, False),
    "reduce": (True, True, False),
    "alltoall": (False, False, True),
    "hypercube": (False, False, True),
}
SIZES = {4096: 23.75, 1 << 20: 412.5, 1 << 30: 52_300.0}  # bytes, and their time in microseconds


def fitted(value, width):
    texts = (f"{value:{width}.{digits}f}" for digits in (2, 1, 0))
    return next((text for text in texts if len(text) <= width), f"{value:{width}.1e}")


def rank_line(release, rank, group, host):
    number = f"  Rank {rank:2} Group {group:2}" if release >= (2, 13, 4) else f"   Rank {rank:2}"
    bus = "0000:1b:00" if release >= (2, 14, 1) else "0x1b"
    return f"#{number} Pid {7000 + rank:6} on {host:>10} device {rank % 8:2} [{bus}] GPU"


def output(
    release=RELEASES[-1],
    program="all_reduce",
    times=SIZES,
    ranks=16,
    *,
    groups=(0,),
    datatype="float",
    cycles=1,
    log=(),
    interruption="",
    every_column=False,
):
    """Each host has 8 ranks. `interruption` is printed wherever NCCL may log within a row."""
    reduces, rooted, blocks = PROGRAMS[program]
    uniform = release >= (2, 13, 0)
    stamped, per_iteration = (every_column and release >= r for r in ((2, 17, 6), (2, 19, 2)))
    lines = []
    if release >= (2, 17, 4):
        name = ".".join(map(str, release))
        lines.append(f"# nccl-tests version {name} nccl-headers=22809 nccl-library=22809")
    if release >= (2, 16, 7):
        lines.append(f"# Collective test starting: {program}_perf")
    lines += [
        f"# nThread 1 nGpus 1 minBytes {min(times)} maxBytes {max(times)} step: 2(factor) "
        f"warmup iters: 5 iters: 20 {'agg iters: 1 ' * uniform}validation: 1 "
        f"{'graph: 0' * uniform}{' unalign: 0' * (release >= (2, 18, 2))}",
        "#",
        "# Using devices",
        *(rank_line(release, r, groups[r % len(groups)], f"gpu{r // 8}") for r in range(ranks)),
        *(f"gpu0:7000:7050 [0] NCCL INFO {message}" for message in log),
        "#",
        f"#{'out-of-place':>60}{'in-place':>31}",
    ]
    blank = program == "hypercube" or release < (2, 13, 4)
    labels = {
        "redop": "sum" if reduces else "" if blank else "none",
        "root": "0" if rooted else "-1",
    }
    if not uniform:
        labels = {
            k: v for (k, v), has in zip(labels.items(), (reduces, rooted), strict=True) if has
        }
    width = 8 if release >= (2, 10, 0) else 6
    titles = ["time", "algbw", "busbw", "#wrong" if uniform else "error"]
    titles += ["i_min", "i_max", "i_p99", "i_cv%"] * per_iteration
    names = "".join(f"  {name:>6}" for name in [*labels, *titles, *titles])
    lines.append(
        f"# {'size':>10}  {'count':>12}  {'type':>{width}}{names}{'  timestamp' * stamped}"
    )
    lines.append(f"# {'(B)':>10}  (elements)  (us)  (GB/s)  (GB/s)  (us)  (GB/s)  (GB/s)")
    members = ranks // len(groups)
    factor = (members - 1) / members * (2 if program == "all_reduce" else 1)
    for size, time in [*times.items()] * cycles:
        algbw = size / time / 1e3
        busbw = algbw if rooted else algbw * factor
        half = f"  {fitted(time, 7)}  {fitted(algbw, 6)}  {fitted(busbw, 6)}"
        half += f"  {'0':>6}" if uniform else "  2e-07"
        half += "    11.00    99.00    98.00     4.50" * per_iteration
        head = f"{size:12}  {size // 4 // (members if blocks else 1):12}  {datatype:>{width}}"
        head += "".join(f"  {label:>6}" for label in labels.values())
        lines.append(interruption.join([head, half, half]) + "  2026-01-31 12:00:00" * stamped)
    lines += ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 9.5 ", "#"]
    if release >= (2, 16, 7):
        lines.append(f"# Collective test concluded: {program}_perf")
    return "\n".join(lines) + "\n\n"
