"""Starting ranks on this machine, so that none outlives the command that started it.

A subcommand that runs on several ranks begins with

    if not launch.is_rank(np):
        raise typer.Exit(launch.relaunch(np))

and from there on is one rank, whether this module, torchrun, mpirun or srun started it.
"""

import ctypes
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from uccl_bench.errors import BenchError

# Slurm's number for the step that holds salloc's shell.
_INTERACTIVE_STEP = str(0xFFFFFFFA)
# This command sets it when it starts mpirun, so that each rank dies if mpirun does.
DIE_WITH_PARENT = "UCCL_BENCH_TIED"
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.02
# After one rank fails, the others get this long to say what they saw.
_GRACE_SECONDS = 2.0

_prctl = ctypes.CDLL(None).prctl

Process = subprocess.Popen[bytes]


def is_rank(np: int | None = None) -> bool:
    """Whether a launcher started this process as one rank of a job. `np` is the user's --np."""
    from uccl_bench.internals import MPIEXEC, MPIRUN, SRUN, TORCHRUN, started_by_mpiexec

    env = os.environ
    if (TORCHRUN.rank in env and TORCHRUN.world_size in env) or MPIRUN.rank in env:
        return True
    if started_by_mpiexec(env) and MPIEXEC.world_size in env:
        return True
    if SRUN.rank not in env or SRUN.world_size not in env:  # A batch script is in no step.
        return False
    tasks, on_terminal = env[SRUN.world_size], "SLURM_PTY_PORT" in env
    wants_others = np is not None and str(np) != tasks
    # A shell in `srun --pty` is the task, and what is typed into it only inherits its variables.
    typed = env.get("SLURM_STEP_ID") == _INTERACTIVE_STEP or (on_terminal and _is_shell_job())
    if tasks == "1":
        return not (typed or on_terminal or wants_others)
    return not (typed or (on_terminal and wants_others))


def _is_shell_job() -> bool:
    """Whether an interactive shell started this: it has a terminal, and its own process group."""
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return os.getpgrp() != os.getsid(0)
    return False


def job_environment(address: str, port: int, interface: str) -> dict[str, str]:
    """The variables that say where ranks meet, and keep their sockets on one interface."""
    return {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "UCCL_PY_IFNAME": f"={interface}",
        "NCCL_SOCKET_IFNAME": f"={interface}",
        "GLOO_SOCKET_IFNAME": interface,
        # Ranks share the cores, so a thread pool for each would only compete.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        "OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1"),
    }


def rank_environment(rank: int, hosts: Sequence[int]) -> dict[str, str]:
    """The variables that make a process one rank, given the host of each."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(hosts)),
        "LOCAL_RANK": str(hosts[:rank].count(hosts[rank])),
        "LOCAL_WORLD_SIZE": str(hosts.count(hosts[rank])),
    }


@contextmanager
def reserved_port() -> Iterator[int]:
    """A loopback TCP port that the kernel gives nobody else, but a rank can still listen on."""
    from uccl_bench import internals

    def hold(port: int) -> socket.socket:
        with ExitStack() as stack:
            holder = stack.enter_context(socket.socket())
            holder.bind(("127.0.0.1", port))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            stack.pop_all()
        return holder

    ports = internals.port_range(internals.settings([], checked=False))
    try:
        holder = internals.on_free_port(ports, hold)
    except OSError as error:
        raise BenchError(f"the ranks have nowhere to meet: {error.strerror}") from None
    with holder:
        yield holder.getsockname()[1]


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was killed by signal {-returncode} ({signal.strsignal(-returncode)})"


def die_with_parent(parent: int) -> None:
    """Has the kernel kill this process when `parent`, the process that started it, ends."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


class ProcessGroup:
    """Children that end when the `with` block does, or when this process dies in any way.

    Use it from the main thread: the kernel ties a child to the thread that started it.
    """

    def __init__(self) -> None:
        self.processes: list[Process] = []

    def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        setup: Callable[[], None] | None = None,
        **options: Any,
    ) -> Process:
        """Starts `command` with `env` added, after `setup` in the child; `options` are Popen's."""
        parent = os.getpid()

        def prepare() -> None:
            # Ctrl-C then reaches only the parent, which ends the child and whatever that has
            # started, rather than each rank printing its own traceback.
            os.setpgid(0, 0)
            if setup is not None:
                setup()
            die_with_parent(parent)

        options.setdefault("stdin", subprocess.DEVNULL)
        process: Process = subprocess.Popen(
            command,
            env={**os.environ, **(env or {})},
            preexec_fn=prepare,
            **options,
        )
        self.processes.append(process)
        return process

    def wait(self, tick: Callable[[], None] = lambda: None) -> int:
        """Waits for all, or for the first failure, and returns its exit status or 0."""
        while True:
            codes = [process.poll() for process in self.processes]
            if any(codes):
                return self._fail(codes)
            if None not in codes:
                return 0
            tick()
            time.sleep(_POLL_SECONDS)

    def _fail(self, codes: list[int | None]) -> int:
        # If several ranks have failed, one killed by a signal is the likeliest cause.
        code, rank = min((code, rank) for rank, code in enumerate(codes) if code)
        if code < 0:
            print(f"uccl-bench: rank {rank} {describe_exit(code)}", file=sys.stderr)
        deadline = time.monotonic() + _GRACE_SECONDS
        with suppress(subprocess.TimeoutExpired):
            for process in self.processes:
                process.wait(max(0.0, deadline - time.monotonic()))
        return code if code > 0 else 128 - code  # as a shell reports it

    def kill(self) -> None:
        for process in self.processes:
            if process.returncode is None:  # It is not yet reaped, so the id is still its own.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def __enter__(self) -> "ProcessGroup":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        for process in self.processes:
            process.wait()
            for stream in (process.stdin, process.stdout, process.stderr):
                if stream is not None:
                    with suppress(BrokenPipeError):
                        stream.close()


def run_local(command: Sequence[str], ranks: int) -> int:
    """Runs `command` as `ranks` ranks on loopback, and returns the job's exit status."""
    with reserved_port() as port, ProcessGroup() as group:
        shared = job_environment("127.0.0.1", port, "lo")
        for rank in range(ranks):
            group.start(
                command, shared | rank_environment(rank, [0] * ranks), stderr=subprocess.PIPE
            )
        relay = threading.Thread(target=_relay, args=(group.processes,), daemon=True)
        relay.start()
        try:
            return group.wait()
        finally:
            group.kill()
            relay.join(_GRACE_SECONDS)


def _relay(processes: Sequence[Process]) -> None:
    """Passes on the ranks' standard error, showing once a message that several ranks print."""
    shown: Counter[bytes] = Counter()
    with selectors.DefaultSelector() as selector:
        for process in processes:
            assert process.stderr is not None
            selector.register(process.stderr, selectors.EVENT_READ, (bytearray(), Counter()))
        while selector.get_map():
            for key, _ in selector.select():
                pending, printed = key.data
                data = os.read(key.fd, 65_536)
                pending += data
                end = pending.rfind(b"\n") + 1 if data else len(pending)
                for line in bytes(pending[:end]).splitlines(keepends=True):
                    if line.startswith((b"uccl-bench: ", b"uccl-py: ")):
                        printed[line] += 1
                        if printed[line] <= shown[line]:
                            continue
                        shown[line] += 1
                    with suppress(OSError):  # Keep draining, or a rank would block on its pipe.
                        os.write(2, line)
                del pending[:end]
                if not data:
                    selector.unregister(key.fd)


def python_module(name: str, *arguments: str) -> list[str]:
    """The command that runs an installed module, unshadowed by the user's working directory."""
    run = (
        "import sys; sys.path.remove('') if '' in sys.path else None; import runpy; "
        "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    return [sys.executable, "-c", run, name, *arguments]


def relaunch(ranks: int) -> int:
    """Runs this very command line again as `ranks` local ranks."""
    return run_local(python_module("uccl_bench", *sys.argv[1:]), ranks)
