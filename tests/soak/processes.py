"""The processes of the soak: ranks that last, and short-lived clients, some of them killed."""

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
CLIENT_LOG = SCRATCH / "client-log"
_PORT = 29500
_CLIENT_BYTES = 30_000
_TIMEOUT = 600  # The supervisor finds a hang long before this.


def log_of(rank):
    """The file to which a rank writes one line of JSON for each round."""
    return SCRATCH / f"rounds{rank}"


def _handle_of(rank, purpose):
    return SCRATCH / f"{purpose}{rank}"


def _size(rng):
    return rng.choice([0, 1, 512, 513, rng.randrange(20_000), rng.randrange(200_000)])


def _message(size, *key):
    return random.Random(repr(key)).randbytes(size)


class Rank:
    """All ranks draw the same random numbers, so each knows what the others send."""

    def __init__(self, rank, seed):
        fabric.move_to_host(rank)
        self.rank, self.seed = rank, seed
        self.rng = random.Random(seed)
        # A communicator keeps each size's plan, up to a limit that a soak would not reach.
        self.counts = [1 + _size(self.rng) // 4 for _ in range(48)]
        self.wrong = self.checked = self.clients_wrong = self.clients_served = 0
        self.endpoint = uccl_py.Endpoint()
        self.listener, client_listener = self.endpoint.listen(), self.endpoint.listen()
        _handle_of(rank, "ranks").write_bytes(self.listener.handle)
        _handle_of(rank, "clients").write_bytes(client_listener.handle)
        self.server = threading.Thread(target=self.serve, args=(client_listener,), daemon=True)
        self.server.start()
        self.comm = self.communicator(_PORT)
        self.meet_every_rank()

    def meet_every_rank(self):
        """Makes all lifelines before the faults, which could delay one until it seemed a leak."""
        for shift in range(RANKS):
            handle = _handle_of((self.rank + shift) % RANKS, "ranks").read_bytes()
            with self.endpoint.connect(handle), self.listener.accept():
                self.comm.barrier()

    def communicator(self, port, **settings):
        address = fabric.host_address(0)
        return uccl_py.Communicator(self.rank, RANKS, address, port, timeout=_TIMEOUT, **settings)

    def run(self):
        with log_of(self.rank).open("w", buffering=1) as log:
            for turn in itertools.count():
                self.reduce(self.comm, turn)
                self.exchange(turn)
                if turn % 10 == 2:
                    self.reduce_on_new_engine(turn)
                assert self.server.is_alive()
                print(json.dumps(self.sample()), file=log)
                if self.comm.all_reduce(np.array([int(STOP.exists())]), "max")[0]:
                    break
            print(json.dumps(self.sample() | {"done": True}), file=log)
        signal.pause()

    def reduce(self, comm, turn):
        array = np.empty(self.rng.choice(self.counts), np.float32)
        payload.fill(array, payload.operand(self.rank, RANKS, "sum", turn, array.size))
        comm.all_reduce(array)
        expected = payload.reduced(RANKS, "sum", turn, array.dtype, array.size)
        self.wrong += payload.count_wrong(array.view(np.uint8), expected.view(np.uint8))
        self.checked += array.nbytes

    def exchange(self, turn):
        """Sends messages over a new flow, which is sometimes closed in the middle of them."""
        shift, sizes = self.rng.randrange(RANKS), [_size(self.rng) for _ in range(3)]
        abandoned = self.rng.random() < 0.25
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
                    buffer = bytearray(sizes[tag] + 128)
                    receives[tag] = buffer, into.irecv(buffer, tag)
            if abandoned:
                time.sleep(0.01)
                out.close()
            for tag, (buffer, request) in receives.items():
                with suppress(*[uccl_py.PeerError] * abandoned):
                    assert request.wait() == sizes[tag]
                    expected = _message(sizes[tag], self.seed, turn, source, tag) + bytes(128)
                    self.wrong += _differences(buffer, expected)
                    self.checked += sizes[tag]
            for request in [] if abandoned else sends:
                request.wait()
            if abandoned:  # Otherwise this rank's close could fail its neighbour's isend.
                self.comm.barrier()

    def reduce_on_new_engine(self, turn):
        """Reduces on another communicator, whose settings give it an engine of its own."""
        with self.communicator(_PORT + 1 + turn % 100, paths=16) as comm:
            self.reduce(comm, turn + 1)
            self.comm.barrier()  # An outage can outlast the second for which closing lingers.

    def serve(self, client_listener):
        pending = []
        while True:
            with suppress(uccl_py.WaitTimeoutError):
                flow, buffer = client_listener.accept(0.1), bytearray(_CLIENT_BYTES)
                with suppress(uccl_py.PeerError):
                    pending.append((flow, buffer, flow.irecv(buffer)))
            pending = [each for each in pending if not self.finish_client(*each)]

    def finish_client(self, flow, buffer, request):
        with suppress(uccl_py.PeerError):
            if not request.test():
                return False
            self.clients_wrong += _differences(buffer, _client_message(bytes(buffer[:8])))
            self.clients_served += 1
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
            "wrong": self.wrong + self.clients_wrong,
            "checked": self.checked + self.clients_served * _CLIENT_BYTES,
        }


def _differences(found, expected):
    return int(
        np.count_nonzero(np.frombuffer(found, np.uint8) != np.frombuffer(expected, np.uint8))
    )


def _client_message(name):
    return name + _message(_CLIENT_BYTES - len(name), name)


def _run_client(name, ending):
    with uccl_py.Endpoint() as endpoint:
        flows = [endpoint.connect(_handle_of(r, "clients").read_bytes()) for r in range(RANKS)]
        sends = [flow.isend(_client_message(name)) for flow in flows]
        if ending == "killed while sending":
            os.kill(os.getpid(), signal.SIGKILL)
        for request, flow in zip(sends, flows, strict=True):
            request.wait()
            flow.close()
        if ending == "killed while idle":
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)


def run_clients(seed):
    """Runs one client after another, on a host of their own. It ends only if one of them fails."""
    fabric.move_to_host(RANKS)
    rng = random.Random(seed)
    endings = itertools.cycle(["killed while sending", "killed while idle", "closes"])
    with CLIENT_LOG.open("w", buffering=1) as log:
        for ending in endings:
            client = sandbox.fork(partial(_run_client, rng.randbytes(8), ending))
            status = os.waitstatus_to_exitcode(os.waitpid(client, 0)[1])
            assert status == (0 if ending == "closes" else -signal.SIGKILL)
            print(ending, file=log)
            time.sleep(0.1)
