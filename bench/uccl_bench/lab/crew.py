"""Starts the ranks of a lab run on their hosts, and gives them orders."""

import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from uccl_bench import launch, transports
from uccl_bench.errors import BenchError
from uccl_bench.lab import fabric, sandbox
from uccl_bench.lab.rank import CONTROL, Rank
from uccl_bench.lab.sandbox import SCRATCH

_PORT = 29500
_LOG = SCRATCH / "log"


class RunFailed(BenchError):
    """The transport failed, which is a result; the lab itself is in order."""


def environment(rank: int, hosts: list[int]) -> dict[str, str]:
    """What tells a process on a host of the lab which rank it is."""
    shared = launch.job_environment(fabric.host_address(hosts[0]), _PORT, fabric.INTERFACE)
    shared |= {"UCCL_PY_WIRE": "udp", "UCCL_BENCH_LAB": "1"}
    return shared | launch.rank_environment(rank, hosts)


class Crew:
    def __init__(self, transport: str, hosts: list[int], patience: float) -> None:
        self._kind = transports.KINDS[transport]
        # Peers chatter, so their output is kept for when they fail.
        self._quiet = transport in transports.PEERS
        self._hosts = hosts
        self._patience = patience
        self._links: list[Connection] = []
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
                    sandbox.fork(partial(self._become, rank))
            links: dict[int, Connection] = {}
            deadline = time.monotonic() + self._patience
            while len(links) < len(self._hosts):
                if wait([listener], 0.1):
                    link = Connection(listener.accept()[0].detach())
                    links[link.recv()] = link
                elif time.monotonic() > deadline or (self._mpirun and self._mpirun.poll()):
                    raise RunFailed(f"its ranks did not start{_last_words()}")
        self._links = [links[rank] for rank in sorted(links)]

    def ask(
        self, method: str, *arguments: object, tick: Callable[[], float] | None = None
    ) -> list[Any]:
        """Has every rank call `method`. `tick` runs meanwhile, and says when to run it next."""
        deadline = time.monotonic() + self._patience
        for link in self._links:
            link.send((method, arguments))
        answers: dict[str, dict[int, Any]] = {"result": {}, "gather": {}}
        while len(answers["result"]) < len(self._links):
            if tick is None and time.monotonic() > deadline:
                step = method.replace("_", " ")
                raise RunFailed(f"it did not {step} within {self._patience:.0f} s")
            for ready in wait(self._links, max(0.0, tick()) if tick else 1.0):
                rank = self._links.index(ready)  # type: ignore[arg-type]
                kind, value = self._receive(rank)
                answers[kind][rank] = value
            if len(answers["gather"]) == len(self._links):
                values = [answers["gather"].pop(rank) for rank in range(len(self._links))]
                for link in self._links:
                    link.send(values)
        return [value for _, value in sorted(answers["result"].items())]

    def _receive(self, rank: int) -> tuple[str, Any]:
        try:
            kind, value = self._links[rank].recv()
        except (EOFError, ConnectionError):
            raise RunFailed(f"rank {rank} died{_last_words()}") from None
        if kind == "error":
            raise RunFailed(f"rank {rank}: {value.splitlines()[0]}")
        return kind, value

    def _become(self, rank: int) -> None:
        fabric.move_to_host(self._hosts[rank])
        os.environ.update(environment(rank, self._hosts) | dict(self._kind.env))
        if self._quiet:
            log = os.open(_LOG, os.O_WRONLY | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
        Rank(rank).serve()

    def _start_mpirun(self) -> None:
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
        settings = {
            "plm_rsh_agent": str(agent),
            "plm_rsh_no_tree_spawn": "1",
            "routed": "direct",
            "mpi_yield_when_idle": "1",  # each host believes it has the cores to itself
        }
        for name, value in settings.items():
            command += ["--mca", name, value]
        command += launch.python_module("uccl_bench.lab.mpi_rank")
        with _LOG.open("ab") as log:
            self._mpirun = subprocess.Popen(
                [str(agent), "host0", "exec " + shlex.join(command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(SCRATCH)},
            )


def _last_words() -> str:
    words = [word for word in _LOG.read_text(errors="replace").split() if word.strip("-")]
    return f": {' '.join(words)[-400:]}" if words else ""
