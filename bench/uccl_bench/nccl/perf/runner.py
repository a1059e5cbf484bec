"""Running a user's nccl-tests command under chosen variables, and keeping what it prints."""

import itertools
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from uccl_bench import launch
from uccl_bench.errors import BenchError, UsageError
from uccl_bench.nccl.perf import checks, parser
from uccl_bench.nccl.perf.run import Run

# TUNING is left out, because it logs every collective and would be timed too.
_LOGGING = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV",
    "NCCL_DEBUG_FILE": "",
}
_PROGRAM = re.compile(r"(?:[^=\s-][^=\s]*)?\w_perf(?:_\w+)?")
_POLL_SECONDS = 0.01
_GRACE_SECONDS = 15.0  # for a launcher to end its ranks on other nodes


def _programs(command: Sequence[str]) -> list[int]:
    """Where the nccl-tests program is, in each part of a command such as `mpirun A : B`."""
    colons = [index for index, word in enumerate(command) if word == ":"]
    parts = [
        [
            index
            for index in range(start + 1, end)
            # -J names a job to srun, and a file to nccl-tests.
            if _PROGRAM.fullmatch(command[index])
            and not {"-J", "--output_file"} & {*command[:index][-1:]}
        ]
        for start, end in itertools.pairwise([-1, *colons, len(command)])
    ]
    if any(parts) and not all(parts):
        raise UsageError(
            "one part of the command, between colons, has no program named like all_reduce_perf, "
            "so its ranks would not get the variables; name the program in every part"
        )
    return [indexes[-1] for indexes in parts if indexes]


def with_variables(command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Puts `env NAME=value` before each program, as not every launcher passes variables on."""
    words, settings = list(command), [f"{name}={value}" for name, value in variables.items()]
    for index in filter(None, reversed(_programs(command))):
        program = words[index]
        if "/" not in program and os.path.isfile(program):  # a launcher would have found it here
            program = os.path.abspath(program)
        words[index : index + 1] = ["env", *settings, program]
    return words


def _append(path: Path, line: str) -> None:
    """Adds to an output what only the runner knows, so that `tune --saved` knows it too."""
    with path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(f"\n{line}\n")


class Runner:
    """Runs a command repeatedly. Its outputs go to `folder`, or to a new one named after `stem`."""

    def __init__(
        self, command: Sequence[str], folder: Path | None, stem: str, timeout: float
    ) -> None:
        if not command:
            raise UsageError("give a command after --, such as: -- srun all_reduce_perf -e 1G -f 2")
        self.command, self.timeout = command, timeout
        self._programs = [command[index] for index in _programs(command)]
        self.folder = (folder or Path(time.strftime(f"{stem}-%Y%m%d-%H%M%S"))).absolute()
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise UsageError(f"{self.folder} is in use; give --save a new or empty folder")
        self.folder.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, variables: Mapping[str, str]) -> Run:
        """Runs the command once. A run that fails or hangs is returned with its `fault`.

        A run that did not use the variables is an error, since the next would not either.
        """
        path = self.folder / f"{name}.txt"
        ours = {k: v for k, v in os.environ.items() if k.startswith("UCCL_PY_")}
        started = time.monotonic()
        problem = self._execute(path, ours | _LOGGING | dict(variables))
        if program := parser.program_in(" ".join(self._programs or self.command)):
            _append(path, f"{parser.PROGRAM_MARK}{program}_perf")
        if problem:
            _append(path, parser.FAULT_MARK + problem)
        try:
            run, *others = parser.read(path)
        except UsageError as error:
            run, others = Run(str(path), failure=problem or f"is unreadable: {error}"), []
        if others:
            raise UsageError(
                f"{path} holds several runs: the command must start one job, so build nccl-tests "
                "with MPI=1 and use the launcher's MPI support, such as srun --mpi=pmix"
            )
        if not run.fault and (
            problem := checks.contradiction(run, variables)
            or (None if self._programs else checks.host_without_log(run))
        ):
            _append(path, f"{parser.FAULT_MARK}has a log that {problem}")
            raise BenchError(f"NCCL's log in {path} {problem}")
        outcome = run.fault or f"{time.monotonic() - started:.0f} s"
        print(f"# {name}: {outcome}", file=sys.stderr, flush=True)
        return run

    def _execute(self, path: Path, variables: Mapping[str, str]) -> str | None:
        command = with_variables(self.command, variables)
        with path.open("ab") as file, launch.ProcessGroup() as group:
            try:
                process = group.start(command, variables, stdout=file, stderr=subprocess.STDOUT)
            except OSError as error:
                raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
            try:
                return self._wait(process, path)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGTERM)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_GRACE_SECONDS)
                    with suppress(ProcessLookupError):  # ranks that outlived their launcher
                        os.killpg(process.pid, signal.SIGKILL)

    def _wait(self, process: launch.Process, path: Path) -> str | None:
        deadline = time.monotonic() + self.timeout
        while process.poll() is None:
            if time.monotonic() > deadline:
                return f"hung: it had not ended after {self.timeout:g} s (see --timeout)"
            if path.stat().st_size > parser.BYTES_MAX // 2:
                return f"was stopped after printing {parser.BYTES_MAX >> 21} MiB"
            time.sleep(_POLL_SECONDS)
        return launch.describe_exit(process.returncode) if process.returncode else None
