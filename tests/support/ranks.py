"""Runs functions in real processes, alone or as the ranks of a job on loopback."""

import multiprocessing
import signal
import socket
import time
import traceback
from contextlib import ExitStack, contextmanager

import uccl_py

# Only a test that is about to fail waits this long.
TIMEOUT = 90

fork = multiprocessing.get_context("fork")


class Child:
    """A forked process that runs one function. Leaving the block kills it if it still runs."""

    def __init__(self, function, *arguments):
        self._results, sender = fork.Pipe(duplex=False)
        self._process = fork.Process(target=_report, args=(sender, function, arguments))
        self._process.start()
        sender.close()
        self.pid = self._process.pid

    def outcome(self):
        """What the function returned or raised; None if the process died first."""
        assert self._results.poll(TIMEOUT), "the process hangs"
        try:
            outcome, trace = self._results.recv()
        except EOFError:
            return None
        print(trace, end="")
        self._process.join(TIMEOUT)
        assert self._process.exitcode == 0
        return outcome

    def result(self):
        """What the function returned. What it raised is raised here."""
        outcome = self.outcome()
        if isinstance(outcome, BaseException):
            raise AssertionError(f"the process raised {outcome!r}") from outcome
        assert self._process.exitcode == 0, "the process died"
        return outcome

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.join()
        self._results.close()


def _report(sender, function, arguments):
    # A shell's background job starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sender.send((function(*arguments), ""))
    except BaseException as error:
        sendable = isinstance(error, Exception | KeyboardInterrupt)
        sender.send((error if sendable else AssertionError(error), traceback.format_exc()))


@contextmanager
def reserved_port(address="127.0.0.1"):
    """A port that the kernel gives to nobody else, and on which a server may still listen."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        yield holder.getsockname()[1]


@contextmanager
def children(function, arguments):
    """One process for each argument."""
    with ExitStack() as stack:
        yield [stack.enter_context(Child(function, argument)) for argument in arguments]


@contextmanager
def job(body, size, address="127.0.0.1", settings=lambda rank: {}, **common):
    """Starts `body(comm)` on each of `size` ranks."""

    def main(rank):
        chosen = {"timeout": TIMEOUT, "connect_timeout": TIMEOUT, **common, **settings(rank)}
        with uccl_py.Communicator(rank, size, address, port, **chosen) as comm:
            return body(comm)

    with reserved_port(address) as port, children(main, range(size)) as ranks:
        yield ranks


def run_job(body, size, **options):
    """What each rank returned."""
    with job(body, size, **options) as ranks:
        return [rank.result() for rank in ranks]


def job_outcomes(body, size, **options):
    """What each rank returned or raised."""
    with job(body, size, **options) as ranks:
        return [rank.outcome() for rank in ranks]


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def has_ipv6():
    try:
        with reserved_port("::1"):
            return True
    except OSError:
        return False
