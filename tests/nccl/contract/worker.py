"""Reads tests from standard input, runs each in a forked child, and writes back its exit status."""

import ctypes
import faulthandler
import importlib
import importlib.util
import os
import pickle
import signal
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

ALARM_SECONDS = 240


@dataclass
class Case:
    """One test function, with one set of parameters."""

    SKIPPED = 77

    module: str
    function: str
    arguments: dict
    setup: object
    folder: Path

    @property
    def output(self):
        return self.folder / "output.txt"


def explain(error):
    """Stands in for pytest's report, with the variables of the test's innermost frame."""
    traceback.print_exception(error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    tests = [frame for frame in frames if Path(frame.f_code.co_filename).name.startswith("test_")]
    for name, value in tests[-1].f_locals.items() if tests else ():
        print(f"{name} = {value!r:.300}", file=sys.stderr)


def run(case, plugin):
    from nccl.contract.rig import Rig
    from uccl_bench.nccl.library import NcclLibraryError

    test = getattr(importlib.import_module(case.module), case.function)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    output = os.open(case.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.register(signal.SIGALRM, chain=True)
    if not case.setup.sanitizer:
        faulthandler.enable()
    signal.alarm(ALARM_SECONDS)
    try:
        rig = Rig(case.setup, plugin, case.folder)
        test(rig, **case.arguments)
        rig.close()
    except NcclLibraryError as error:
        print(error, flush=True)
        os._exit(Case.SKIPPED)
    except BaseException as error:
        explain(error)
        os._exit(1)
    ctypes.CDLL(None).exit(0)  # through the plugin's exit handlers


def main(plugin, emulator=None):
    if emulator:
        name = "uccl_bench.nccl.proxy_emulator._emulator"
        spec = importlib.util.spec_from_file_location(name, emulator)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    while sys.stdin.buffer.peek(1):
        pickle.dump(run(pickle.load(sys.stdin.buffer), plugin), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
