"""The processes of the soak: ranks that last, and visitors that come, go and get killed."""

import gc
import itertools
import json
import os
import random
import signal
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np

import uccl_py
from nccl.contract import resources
from uccl_bench import payload
from uccl_bench.lab import fabric, sandbox
from uccl_bench.lab.sandbox import SCRATCH

RANKS = 4
STOP = SCRATCH / "stop"
VISITS = SCRATCH / "visits"
_PORT = 29500
_VISIT_BYTES = 30_000
_PATIENCE = 600  # the conductor finds a hang long before


def log_of(rank):
    """One line of JSON for each round."""
    return SCRATCH / f"rounds{rank}"


def _handle_of(rank, purpose):
    return SCRATCH / f"{purpose}{rank}"


def _size(dice):
    return dice.choice([0, 1, 512, 513, dice.randrange(20_000), dice.randrange(200_000)])


def _message(size, *key):
    return random.Random(repr(key)).randbytes(size)


class Rank:
    """All ranks throw the same dice, so each knows what the others send."""

    def __init__(self, rank, seed):
        fabric.move_to_host(rank)
        self.rank, self.seed = rank, seed
        self.dice = random.Random(seed)
        # A communicator keeps each size's plan, up to a limit that a soak would not reach.
        self.counts = [1 + _size(self.dice) // 4 for _ in range(48)]
        self.wrong = self.checked = self.visitors_wrong = self.visitors_served = 0
        self.endpoint = uccl_py.Endpoint()
        self.listener, door = self.endpoint.listen(), self.endpoint.listen()
        _handle_of(rank, "ranks").write_bytes(self.listener.handle)
        _handle_of(rank, "visitors").write_bytes(door.handle)
        self.host = threading.Thread(target=self.serve, args=(door,), daemon=True)
        self.host.start()
        self.comm = self.communicator(_PORT)

    def communicator(self, port, **settings):
        address = fabric.host_address(0)
        return uccl_py.Communicator(self.rank, RANKS, address, port, timeout=_PATIENCE, **settings)

    def run(self):
        with log_of(self.rank).open("w", buffering=1) as log:
            for turn in itertools.count():
                self.reduce(self.comm, turn)
                self.exchange(turn)
                if turn % 10 == 2:
                    self.regroup(turn)
                assert self.host.is_alive()
                print(json.dumps(self.sample()), file=log)
                if self.comm.all_reduce(np.array([int(STOP.exists())]), "max")[0]:
                    break
            print(json.dumps(self.sample() | {"done": True}), file=log)
        signal.pause()

    def reduce(self, comm, turn):
        array = np.empty(self.dice.choice(self.counts), np.float32)
        payload.fill(array, payload.operand(self.rank, RANKS, "sum", turn, array.size))
        comm.all_reduce(array)
        expected = payload.reduced(RANKS, "sum", turn, array.dtype, array.size)
        self.wrong += payload.count_wrong(array.view(np.uint8), expected.view(np.uint8))
        self.checked += array.nbytes

    def exchange(self, turn):
        """Over a new flow, which is sometimes closed in the middle of its messages."""
        shift, sizes = self.dice.randrange(RANKS), [_size(self.dice) for _ in range(3)]
        abandoned = self.dice.random() < 0.25
        source, handle = (
            (self.rank - shift) % RANKS,
            _handle_of((self.rank + shift) % RANKS, "ranks"),
        )
        with self.endpoint.connect(handle.read_bytes()) as out, self.listener.accept() as into:
            sends = [
                out.isend(_message(size, self.seed, turn, self.rank, tag), tag)
                for tag, size in enumerate(sizes)
            ]
            receives = {}
            with suppress(*[uccl_py.PeerError] * abandoned):
                for tag in reversed(range(len(sizes))):
                    room = bytearray(sizes[tag] + 128)
                    receives[tag] = room, into.irecv(room, tag)
            if abandoned:
                time.sleep(0.01)
                out.close()
            for tag, (room, request) in receives.items():
                with suppress(*[uccl_py.PeerError] * abandoned):
                    assert request.wait() == sizes[tag]
                    expected = _message(sizes[tag], self.seed, turn, source, tag) + bytes(128)
                    self.wrong += _differences(room, expected)
                    self.checked += sizes[tag]
            for request in [] if abandoned else sends:
                request.wait()
            if abandoned:  # or this rank's close could fail its neighbour's isend
                self.comm.barrier()

    def regroup(self, turn):
        """Another communicator, whose settings give it an engine of its own."""
        with self.communicator(_PORT + 1 + turn % 100, paths=16) as comm:
            self.reduce(comm, turn + 1)
            self.comm.barrier()  # an outage can outlast the second for which closing lingers

    def serve(self, door):
        visits = []
        while True:
            with suppress(uccl_py.WaitTimeoutError):
                flow, room = door.accept(0.1), bytearray(_VISIT_BYTES)
                with suppress(uccl_py.PeerError):
                    visits.append((flow, room, flow.irecv(room)))
            visits = [visit for visit in visits if not self.is_over(*visit)]

    def is_over(self, flow, room, request):
        with suppress(uccl_py.PeerError):
            if not request.test():
                return False
            self.visitors_wrong += _differences(room, _visit(bytes(room[:8])))
            self.visitors_served += 1
        flow.close()
        return True

    def sample(self):
        gc.collect()
        stats = self.endpoint.stats()
        peers = [peer for peer in stats.pop("peers") if peer["connected"]]
        counts = {"peers": len(peers), "resent": sum(peer["chunks_resent"] for peer in peers)}
        del peers
        heap, resident = resources.memory_bytes()
        return counts | {
            "heap": heap,
            "resident": resident,
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
            "reports": len(os.listdir(os.environ["UCCL_PY_WATCH_DIR"])),
            "wrong": self.wrong + self.visitors_wrong,
            "checked": self.checked + self.visitors_served * _VISIT_BYTES,
        }


def _differences(found, expected):
    return int(
        np.count_nonzero(np.frombuffer(found, np.uint8) != np.frombuffer(expected, np.uint8))
    )


def _visit(name):
    return name + _message(_VISIT_BYTES - len(name), name)


def _pay_visit(name, ending):
    with uccl_py.Endpoint() as endpoint:
        flows = [endpoint.connect(_handle_of(r, "visitors").read_bytes()) for r in range(RANKS)]
        sends = [flow.isend(_visit(name)) for flow in flows]
        if ending == "killed while sending":
            os.kill(os.getpid(), signal.SIGKILL)
        for request, flow in zip(sends, flows, strict=True):
            request.wait()
            flow.close()
        if ending == "killed while idle":
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)


def send_visitors(seed):
    """One after another, from the host after the ranks'. It ends only if one of them fails."""
    fabric.move_to_host(RANKS)
    dice = random.Random(seed)
    endings = itertools.cycle(["killed while sending", "killed while idle", "closes"])
    with VISITS.open("w", buffering=1) as log:
        for ending in endings:
            visitor = sandbox.fork(partial(_pay_visit, dice.randbytes(8), ending))
            status = os.waitstatus_to_exitcode(os.waitpid(visitor, 0)[1])
            assert status == (0 if ending == "closes" else -signal.SIGKILL)
            print(ending, file=log)
            time.sleep(0.1)
