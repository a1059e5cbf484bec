"""What a sweep is asked to do."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from uccl_bench import units
from uccl_bench.errors import BenchError, UsageError
from uccl_scheduler import ALGORITHMS

# Maps nccl-tests' name for each type to NumPy's.
TYPES = {
    **{name: name for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64")},
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bfloat16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}
OPS = ("sum", "prod", "max", "min", "avg", "mulsum")
REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter", "incast")
EVERY_ROOT = -1
ITERATIONS = 20
_COMPARABLE = ("all_reduce", "all_gather", "alltoall", "permutation", "incast")


@dataclass(frozen=True)
class Options:
    test: str
    minbytes: int
    maxbytes: int
    stepbytes: int
    stepfactor: int
    iters: int | None
    warmup_iters: int
    agg_iters: int
    run_cycles: int
    check: int
    types: list[str]
    ops: list[str]
    root: int
    cputime: bool
    timestamps: bool
    per_iteration: bool
    skipped_iters: int
    memory: bool
    register: bool
    null_stream: bool
    spread: float  # of alltoallv: 0 for equal parts, 1 for parts in proportion to the distance
    least_busbw: float | None
    ranks_per_task: int  # for each process that the launcher starts
    average: int
    blocking: int
    unalign: int
    timeout: float
    output_file: Path | None
    wire: str | None
    device: str
    np: int | None
    compare: bool
    algorithm: str
    stagger: bool | None
    topology: Path | None
    remarks: list[str]  # for the header: flags that mean nothing to this test, and why

    def __post_init__(self) -> None:
        if self.minbytes > self.maxbytes:
            first, last = map(units.format_bytes, (self.minbytes, self.maxbytes))
            raise UsageError(f"-b ({first}) is larger than -e ({last}); both default to 32M")
        if self.stepfactor <= 1 and not self.stepbytes and self.minbytes < self.maxbytes:
            raise UsageError("-i 0 would never reach the last size; give a step, or -f 2")
        if self.compare and (self.types != ["float"] or self.ops not in (["sum"], ["none"])):
            raise UsageError("--compare measures float and sum; leave out -d and -o")
        if self.compare and (self.test not in _COMPARABLE or self.algorithm == "all"):
            raise UsageError(f"--compare is for {', '.join(_COMPARABLE)}, and one --algo")
        check_algorithm(self.test, self.algorithm, "all")
        if self.interleaves and (self.cputime or self.timestamps or self.per_iteration):
            raise UsageError(
                "-C, -S and -I change nccl-tests' table, which --compare and --algo all replace; "
                "leave out one or the other"
            )
        if self.per_iteration and self.skipped_iters >= (self.iters or ITERATIONS):
            raise UsageError(f"-K {self.skipped_iters} would skip every iteration; raise -n")
        if self.device != "cpu":
            self._check_gpu()
        elif self.null_stream:
            raise UsageError(
                "-y 1 chooses a CUDA stream, and host memory has none; add --device cuda"
            )

    @property
    def interleaves(self) -> bool:
        """Whether transports or algorithms take turns."""
        return self.compare or self.algorithm == "all"

    def _check_gpu(self) -> None:
        if self.device != "cuda":
            raise UsageError(f"--device: there is no {self.device}; try cpu or cuda")
        if self.compare:
            raise UsageError("--compare measures host memory; leave out --device")
        if not find_spec("cupy"):
            raise BenchError(
                "--device cuda needs CuPy; run `pip install 'uccl-py[cupy]'` for CUDA 12, or "
                "[cupy-cuda13]"
            )

    def sizes(self) -> Iterator[int]:
        size = self.minbytes
        while size <= self.maxbytes:
            yield size
            if self.stepfactor > 1:
                size = max(1, size * self.stepfactor)
            else:
                size += max(1, self.stepbytes)


def collective_of(test: str) -> str:
    """The scheduler's name for the collective that a test of nccl-tests runs."""
    return "all_to_all" if test.startswith("alltoall") else test


def check_algorithm(test: str, algorithm: str, *extra: str) -> None:
    names = ALGORITHMS.get(collective_of(test))
    choices = ("auto", *names, *extra) if names else ("auto",)
    if algorithm not in choices:
        raise UsageError(f"--algo: {test} has no {algorithm}; try {', '.join(choices)}")


def read_types(text: str) -> list[str]:
    found = [name for name, alias in TYPES.items() if text.lower() in (name, alias, "all")]
    if not found:
        raise UsageError(f"-d: there is no type {text}; try {', '.join(TYPES)} or all")
    return found


def read_ops(text: str) -> list[str]:
    if text.lower() not in (*OPS, "all"):
        raise UsageError(f"-o: there is no operation {text}; try {', '.join(OPS)} or all")
    return list(OPS) if text.lower() == "all" else [text.lower()]
