"""What a test is given, and the process that starts each."""

import ctypes
import faulthandler
import importlib
import os
import signal
import sys
from multiprocessing.connection import Connection

import pytest

import uccl_py
from nccl.contract.worker import explain
from support.fake_cuda import Driver
from support.fake_verbs import FakeVerbs
from support.ranks import TIMEOUT

# How GPU memory travels: the wire, and whether the NIC has nvidia-peermem and DMA-BUFs.
MODES = {
    "udp": ("udp", False, False),
    "ud": ("ud", True, True),
    "staged": ("direct", False, False),
    "peermem": ("direct", True, False),
    "dmabuf": ("direct", False, True),
}
IN_PLACE = ("peermem", "dmabuf")


def over(*routes):
    return pytest.mark.parametrize("mode", routes or MODES)


class Machine:
    def __init__(self, folder, cuda):
        self.folder, self.cuda = folder, Driver(cuda)

    def equip(self, mode, nics=1, **options):
        os.environ["UCCL_PY_WIRE"], peermem, dmabuf = MODES[mode]
        verbs = FakeVerbs(self.folder, nics, peermem, dmabuf, **options)
        os.environ.update(verbs.environment())
        self.nics, self.nic = verbs.nics, verbs.nics[0]

    def flow(self, mode, **settings):
        """Both ends of a flow from a new endpoint to itself."""
        self.equip(mode)
        self.endpoint = uccl_py.Endpoint(**settings)
        with self.endpoint.listen() as listener:
            return self.endpoint.connect(listener.handle), listener.accept()

    def log(self):
        return (self.folder / "log").read_text()


def run(test, arguments, folder, cuda):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(TIMEOUT)
    machine = Machine(folder, cuda)
    try:
        test(machine, **arguments)
        assert not machine.cuda.complaints
        assert not machine.cuda.contexts
    except BaseException as error:
        print(*machine.cuda.complaints, file=sys.stderr)
        explain(error)
        os._exit(1)
    ctypes.CDLL(None).exit(0)


def main(descriptor, cuda):
    with Connection(int(descriptor)) as jobs:
        while True:
            try:
                module, name, arguments, folder = jobs.recv()
            except EOFError:
                return
            test = getattr(importlib.import_module(f"gpu_memory.{module}"), name)
            if not (child := os.fork()):
                run(test, arguments, folder, cuda)
            jobs.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
