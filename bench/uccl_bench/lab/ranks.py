"""Starts the ranks of a lab run on their hosts, and calls their methods from the coordinator."""

import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from uccl_bench import internals, launch, transports
from uccl_bench.errors import BenchError
from uccl_bench.lab import fabric, sandbox
from uccl_bench.lab.rank import CONTROL, Rank
from uccl_bench.lab.sandbox import SCRATCH

_LOG = SCRATCH / "log"
_LOG_TAIL_CHARACTERS = 400


class RunFailed(BenchError):
    """The transport failed. That is a result to report, and no fault of the lab."""


def environment(rank: int, hosts: list[int], nics: int, job: int = 0) -> dict[str, str]:
    """The variables that make a process in the lab this rank, given the host of each rank."""
    root = fabric.host_address(hosts[0])
    shared = launch.job_environment(root, internals.DEFAULT_PORT + job, fabric.INTERFACE)
    shared |= {"UCCL_PY_WIRE": "udp", "UCCL_BENCH_LAB": "1"}
    shared["UCCL_PY_IFNAME"] = "=" + ",".join(fabric.interfaces(nics))
    return shared | launch.rank_environment(rank, hosts)


class Ranks:
    """The coordinator's side of the `Rank` processes of one job in one run."""

    def __init__(
        self, transport: str, job: int, hosts: list[int], nics: int, timeout: float
    ) -> None:
        self._job = job
        self._kind = transports.KINDS[transport]
        # Other libraries print a lot, so their output goes to a log that is shown if they fail.
        self._quiet = transport in transports.PEERS | transports.STORES
        self._hosts, self._nics = hosts, nics
        self._timeout = timeout
        self._connections: list[Connection] = []
        self._method = ""  # the latest that was called
        self._mpirun: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        _LOG.touch()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(CONTROL)
            listener.listen(len(self._hosts))
            if self._kind.under_mpirun:
                self._start_mpirun()
            else:
                for rank in range(len(self._hosts)):
                    sandbox.fork(partial(self._serve_as, rank))
            connections: dict[int, Connection] = {}
            deadline = time.monotonic() + self._timeout
            while len(connections) < len(self._hosts):
                if wait([listener], 0.1):
                    connection = Connection(listener.accept()[0].detach())
                    connections[connection.recv()] = connection
                elif time.monotonic() > deadline or (self._mpirun and self._mpirun.poll()):
                    raise RunFailed(f"its ranks did not start{_log_tail()}")
        os.unlink(CONTROL)  # for the next job
        self._connections = [connections[rank] for rank in sorted(connections)]

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Calls `method` on every rank, and returns their results."""
        self.begin(method, *arguments)
        return self.finish()

    def begin(self, method: str, *arguments: object) -> None:
        self._method = method
        for connection in self._connections:
            connection.send((method, arguments))

    def finish(self, tick: Callable[[], float] | None = None) -> list[Any]:
        """Serves the all-gathers of the call that has begun, and returns the ranks' results.

        `tick` replaces the timeout: it runs repeatedly, and returns the seconds until it is due.
        """
        deadline = time.monotonic() + self._timeout
        replies: dict[str, dict[int, Any]] = {"result": {}, "gather": {}}
        while len(replies["result"]) < len(self._connections):
            if tick is None and time.monotonic() > deadline:
                step = self._method.replace("_", " ")
                raise RunFailed(f"it did not {step} within {self._timeout:.0f} s")
            for ready in wait(self._connections, max(0.0, tick()) if tick else 1.0):
                rank = self._connections.index(ready)  # type: ignore[arg-type]
                kind, value = self._receive(rank)
                replies[kind][rank] = value
            if len(replies["gather"]) == len(self._connections):
                values = [replies["gather"].pop(rank) for rank in range(len(self._connections))]
                for connection in self._connections:
                    connection.send(values)
        return [value for _, value in sorted(replies["result"].items())]

    def _receive(self, rank: int) -> tuple[str, Any]:
        try:
            kind, value = self._connections[rank].recv()
        except (EOFError, ConnectionError):
            raise RunFailed(f"rank {rank} died{_log_tail()}") from None
        if kind == "error":
            raise RunFailed(f"rank {rank}: {value.splitlines()[0]}")
        return kind, value

    def _serve_as(self, rank: int) -> None:
        fabric.move_to_host(self._hosts[rank])
        os.environ.update(environment(rank, self._hosts, self._nics, self._job))
        os.environ.update(self._kind.env)
        if self._quiet:
            log = os.open(_LOG, os.O_WRONLY | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
        Rank(rank).serve()

    def _start_mpirun(self) -> None:
        # mpirun reaches each host through this script in place of ssh.
        agent = SCRATCH / "remote-shell"
        net, uts = (fabric.namespace("$host", kind) for kind in ("net", "uts"))
        agent.write_text(
            "#!/bin/sh\nhost=$1; shift\n"
            f'exec {fabric.tool("nsenter")} --net={net} --uts={uts} sh -c "$*"\n'
        )
        agent.chmod(0o755)
        ranks = SCRATCH / "ranks"
        ranks.write_text("".join(f"host{host}\n" for host in self._hosts))
        command = transports.mpirun_command(len(self._hosts), fabric.INTERFACE)
        command += ["--hostfile", str(ranks), "--mca", "rmaps", "seq"]
        command += ["--mca", "plm_rsh_agent", str(agent), "--mca", "plm_rsh_no_tree_spawn", "1"]
        command += ["--mca", "routed", "direct"]
        # Each host believes that it has the cores to itself.
        command += ["--mca", "mpi_yield_when_idle", "1"]
        command += launch.python_module("uccl_bench.lab.mpi_rank")
        with _LOG.open("ab") as log:
            self._mpirun = subprocess.Popen(
                [str(agent), "host0", "exec " + shlex.join(command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(SCRATCH)},
            )


def _log_tail() -> str:
    words = [word for word in _LOG.read_text(errors="replace").split() if word.strip("-")]
    return f": {' '.join(words)[-_LOG_TAIL_CHARACTERS:]}" if words else ""
