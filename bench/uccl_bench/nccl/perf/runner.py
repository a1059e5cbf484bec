"""Running a user's nccl-tests command under chosen variables, and keeping what it prints."""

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
from uccl_bench.errors import UsageError
from uccl_bench.nccl.perf import printout

# TUNING is left out, because it logs every collective and would be timed too.
_LOGGING = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV",
    "NCCL_DEBUG_FILE": "",
}
_PROGRAM = re.compile(r"(?:[^=\s-][^=\s]*)?\w_perf(?:_\w+)?")
_POLL_SECONDS = 0.01
_GRACE_SECONDS = 15.0  # for a launcher to end its ranks on other nodes


def with_variables(command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Puts `env NAME=value` before the program, as not every launcher passes variables on."""
    places = [index for index, word in enumerate(command) if _PROGRAM.fullmatch(word)]
    if not places or places[-1] == 0:
        return list(command)
    program, *arguments = command[places[-1] :]
    if "/" not in program and os.path.isfile(program):  # a launcher would have found it here
        program = os.path.abspath(program)
    settings = [f"{name}={value}" for name, value in variables.items()]
    return [*command[: places[-1]], "env", *settings, program, *arguments]


class Runner:
    """Outputs go to `folder`, which by default is a new one in the working directory."""

    def __init__(
        self, command: Sequence[str], folder: Path | None, stem: str, timeout: float
    ) -> None:
        if not command:
            raise UsageError("give a command after --, such as: -- srun all_reduce_perf -e 1G -f 2")
        self.command, self.timeout = command, timeout
        self.folder = (folder or Path(time.strftime(f"{stem}-%Y%m%d-%H%M%S"))).absolute()
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise UsageError(f"{self.folder} is in use; give --save a new or empty folder")
        self.folder.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, variables: Mapping[str, str]) -> printout.Printout:
        """A run that fails or hangs is returned with its `fault`."""
        path = self.folder / f"{name}.txt"
        ours = {k: v for k, v in os.environ.items() if k.startswith("UCCL_PY_")}
        started = time.monotonic()
        if problem := self._execute(path, ours | _LOGGING | dict(variables)):
            with path.open("a") as file:
                file.write(f"\n{printout.FAULT_MARK}{problem}\n")
        try:
            run, *others = printout.read(path)
        except UsageError as error:
            run, others = printout.Printout(str(path), failure=f"is unreadable: {error}"), []
        if others:
            raise UsageError(
                f"{path} holds several runs: the command must start one job, so build nccl-tests "
                "with MPI=1 and use the launcher's MPI support, such as srun --mpi=pmix"
            )
        run.program = run.program or printout.program_in(" ".join(self.command))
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
                return self._watch(process, path)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGTERM)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_GRACE_SECONDS)
                    with suppress(ProcessLookupError):  # ranks that outlived their launcher
                        os.killpg(process.pid, signal.SIGKILL)

    def _watch(self, process: launch.Process, path: Path) -> str | None:
        deadline = time.monotonic() + self.timeout
        while process.poll() is None:
            if time.monotonic() > deadline:
                return f"hung: it had not ended after {self.timeout:g} s (see --timeout)"
            if path.stat().st_size > printout.BYTES_MAX // 2:
                return f"was stopped after printing {printout.BYTES_MAX >> 21} MiB"
            time.sleep(_POLL_SECONDS)
        return launch.describe_exit(process.returncode) if process.returncode else None
