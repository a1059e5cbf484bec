"""Runs a function as root of private namespaces, which vanish with everything in them.

    caller --fork--> supervisor (enters the namespaces) --fork--> process 1 (runs the function)

Each dies with its parent, and when process 1 ends the kernel kills what it started and frees its
mounts and links. So there is nothing to clean up, however the caller ends. Forking, rather than
starting a program, also lets every rank inherit the modules that the caller has imported.
"""

import errno
import gc
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn, TypeVar

from uccl_bench import launch
from uccl_bench.errors import BenchError, is_expected
from uccl_bench.lab import linux

_Result = TypeVar("_Result")

SCRATCH = Path("/run")  # Inside the sandbox, this is an empty tmpfs.
_NAMESPACES = linux.CLONE_NEWNS | linux.CLONE_NEWPID | linux.CLONE_NEWNET | linux.CLONE_NEWIPC
# Each sysctl, the value at which it forbids namespaces, and one that allows them.
_SYSCTLS = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "10000"),
    ("user.max_net_namespaces", "0", "10000"),
)


def fork(function: Callable[[], object]) -> int:
    """Runs `function` in a child process, which never returns to the caller's code."""
    sys.stdout.flush()
    sys.stderr.flush()
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            function()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return pid


def call(function: Callable[[], _Result], tick: Callable[[], None] = lambda: None) -> _Result:
    """Returns what `function` returns inside, calling `tick` a few times a second meanwhile."""
    ours, theirs = Pipe()
    caller = os.getpid()

    def supervise() -> None:
        ours.close()
        _supervise(function, theirs, caller)

    supervisor = fork(supervise)
    try:
        theirs.close()
        while not ours.poll(0.25):
            tick()
        outcome: _Result | BenchError = ours.recv()
    except EOFError:
        raise BenchError("the lab's own process ended unexpectedly") from None
    finally:
        ours.close()
        os.kill(supervisor, signal.SIGTERM)
        os.waitpid(supervisor, 0)
    if isinstance(outcome, BenchError):
        raise outcome
    return outcome


def _supervise(function: Callable[[], object], pipe: Connection, caller: int) -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the caller alone.
    advice = _advice()
    try:
        _enter()
    except OSError as error:
        pipe.send(_refusal(error, advice))
        return
    launch.die_with_parent(caller)
    ending = {signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, ending)

    def begin() -> NoReturn:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ending)
        launch.die_with_parent(0)  # Inside the PID namespace, the parent has the id 0.
        if not pipe.poll():  # The pipe is readable only if the caller has gone.
            pipe.send(_run_inside(function, advice))
        os._exit(0)

    first = fork(begin)
    pipe.close()
    signal.sigwait(ending)
    os.kill(first, signal.SIGKILL)
    os.waitpid(first, 0)  # This returns only when every process inside has gone.


def _enter() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        # Under sudo, a user namespace would shut root out of the user's own files.
        if user == 0 and "SUDO_UID" in os.environ:
            raise PermissionError(errno.EPERM, "unshare")
        linux.unshare(linux.CLONE_NEWUSER | _NAMESPACES)
    except OSError:
        if user != 0:
            raise
        linux.unshare(_NAMESPACES)
    else:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    linux.mount("none", "/", flags=linux.MS_PRIVATE_RECURSIVE)


def _run_inside(function: Callable[[], object], advice: str) -> object:
    try:
        linux.mount("proc", "/proc", "proc", linux.MS_RESTRICTED)
        linux.mount("tmpfs", str(SCRATCH), "tmpfs")
    except OSError as error:
        return _refusal(error, advice)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()  # A collection would copy every inherited page, in the middle of a timed run.
    try:
        return function()
    except Exception as error:
        if not is_expected(error):
            raise
        return error if isinstance(error, BenchError) else BenchError(str(error))


def _advice() -> str:
    """What to tell the user if namespaces turn out to be forbidden."""
    for name, forbidding, allowing in _SYSCTLS:
        with suppress(OSError):
            if Path("/proc/sys", *name.split(".")).read_text().strip() == forbidding:
                return f"Allow them with `sudo sysctl -w {name}={allowing}`"
    return (
        "Allow unprivileged user namespaces, or run it with sudo; "
        "a container needs `docker run --privileged` or the like"
    )


def _refusal(error: OSError, advice: str) -> BenchError:
    return BenchError(
        f"the lab needs namespaces, which this system does not allow ({error.strerror}). {advice}"
    )
