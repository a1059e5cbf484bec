"""One rank of a job on the real libnccl, without a GPU. It writes what happened as JSON."""

import argparse
import contextlib
import ctypes
import json
import os
import random
import re
import signal
import socket
import time
from pathlib import Path

import kernel
import numpy as np

from uccl_bench.nccl.library import JUMP_BYTES, NcclLibrary

POINTER, SIZE, INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
UINT8, SUM = 1, 0
ISEND_OFFSET = 80  # in a net table
SEND = ctypes.CFUNCTYPE(INT, POINTER, POINTER, SIZE, INT, POINTER, POINTER, POINTER)
UNDEFINED = -(2**31)


class NcclError(Exception):
    pass


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class Config(ctypes.Structure):
    """ncclConfig_t as of 2.26. Later releases accept it, and default the fields that follow."""

    _fields_ = [
        ("size", SIZE),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("launch", INT * 4),
        ("net_name", POINTER),
        ("split_share", INT),
        ("traffic_class", INT),
    ]


def address_of(function):
    return ctypes.cast(function, POINTER).value


def replace_cuda(nccl, fake_gpu):
    for name, symbol in nccl.symbols.items():
        if re.fullmatch(r"cuda[A-Z]\w*", name) and symbol.is_function and symbol.size >= JUMP_BYTES:
            nccl.redirect(name, address_of(getattr(fake_gpu, name, fake_gpu.succeed)))


class SendSpy:
    """Replaces a table's isend, to count sends and, for the negative control, to corrupt one."""

    def __init__(self, table, corrupt):
        entry = POINTER.from_address(table + ISEND_OFFSET)
        self.original, self.corrupt, self.sends = SEND(entry.value), corrupt, 0
        self.callback = SEND(self.send)
        entry.value = address_of(self.callback)

    def send(self, comm, data, size, *rest):
        self.sends += 1
        if self.corrupt and size:
            ctypes.c_ubyte.from_address(data + size // 2).value ^= 1
            self.corrupt = False
        return self.original(comm, data, size, *rest)


def traffic_classes():
    """The classes other than 0 that this process's UDP sockets send with, without the ECN bits."""
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(name), socket.AF_INET, 0) as opened:
            if opened.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_UDP:
                found.add(opened.getsockopt(socket.IPPROTO_IP, socket.IP_TOS) & ~3)
    return sorted(found - {0})


def payload(sender, receiver, size):
    return random.Random(f"{sender} {receiver} {size}").randbytes(size)


class Rank:
    def __init__(self, options):
        self.options = options
        self.fake_gpu = ctypes.CDLL(options.fake_gpu)
        self.nccl = NcclLibrary(options.library)
        replace_cuda(self.nccl, self.fake_gpu)
        self.kernel = kernel.Kernel()
        self.on_launch = ctypes.CFUNCTYPE(None, POINTER)(self.kernel.launch)
        POINTER.in_dll(self.fake_gpu, "on_launch").value = address_of(self.on_launch)
        self.nccl.api.ncclGetLastError.restype = ctypes.c_char_p
        self.comm = POINTER()
        self.ignore_launch = ctypes.CFUNCTYPE(None, POINTER)(lambda _: None)
        self.buffers = []

    def check(self, result):
        if result != 0:
            raise NcclError(result, self.nccl.api.ncclGetLastError(None).decode())

    def call(self, name, *arguments):
        self.check(getattr(self.nccl.api, name)(*arguments))

    def network_table(self):
        if os.environ["NCCL_NET"] == "Socket":
            return self.nccl.address("ncclNetSocket")
        plugin = ctypes.CDLL(os.environ["NCCL_NET_PLUGIN"])
        return ctypes.addressof(POINTER.in_dll(plugin, "ncclNetPlugin_v12"))

    def barrier(self, name):
        """Wait until every rank has got here."""
        (self.options.folder / f"{name}.{self.options.rank}").touch()
        while len(list(self.options.folder.glob(f"{name}.*"))) < self.options.ranks:
            time.sleep(0.01)

    def create(self, number):
        path = self.options.folder / f"id-{number}"
        if self.options.rank == 0:
            unique = UniqueId()
            self.call("ncclGetUniqueId", ctypes.byref(unique))
            path.write_bytes(bytes(unique))
        self.barrier(f"create-{number}")
        unique = UniqueId.from_buffer_copy(path.read_bytes())
        arguments = ctypes.byref(self.comm), self.options.ranks, unique, self.options.rank
        if self.options.traffic_class is None:
            self.call("ncclCommInitRank", *arguments)
            return
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 22600, (UNDEFINED,) * 4, None, UNDEFINED)
        config.traffic_class = self.options.traffic_class
        self.call("ncclCommInitRankConfig", *arguments, ctypes.byref(config))

    def run_kernel(self, chunks_left=0):
        assert self.nccl.release == kernel.RELEASE, f"the CPU kernel is for NCCL {kernel.RELEASE}"
        error = INT()
        while self.kernel.waiting() > chunks_left:
            if not self.kernel.advance():
                self.call("ncclCommGetAsyncError", self.comm, ctypes.byref(error))
                self.check(error.value)
                time.sleep(self.options.poll_seconds)

    def all_to_all(self, size):
        """Exchange `size` bytes with every rank, and return how many of the blocks were wrong."""
        rank, peers = self.options.rank, range(self.options.ranks)
        guard = b"\xa5" * 64
        outgoing = [payload(rank, peer, size) for peer in peers]
        incoming = [ctypes.create_string_buffer(bytes(size) + guard) for _ in peers]
        self.call("ncclGroupStart")
        for peer in peers:
            self.call("ncclSend", outgoing[peer], SIZE(size), UINT8, peer, self.comm, None)
            self.call("ncclRecv", incoming[peer], SIZE(size), UINT8, peer, self.comm, None)
        self.call("ncclGroupEnd")
        self.run_kernel()
        return sum(incoming[peer].raw[:-1] != payload(peer, rank, size) + guard for peer in peers)

    def hold_if_asked(self):
        """If the test has made the file `hold`, rank 0 renames it, and waits until it is gone."""
        hold, held = self.options.folder / "hold", self.options.folder / "held"
        if self.options.rank == 0 and hold.exists():
            hold.rename(held)
            while held.exists():
                time.sleep(0.001)

    def all_reduce_until_stopped(self, size):
        """Yields how many bytes of each AllReduce were wrong, until the file `stop` exists."""
        assert (os.environ["NCCL_ALGO"], os.environ["NCCL_PROTO"]) == ("Ring", "Simple")
        rank, ranks = self.options.rank, self.options.ranks
        inputs = [np.frombuffer(payload(each, "all", size), np.uint8) for each in range(ranks)]
        source, expected = inputs[rank].copy(), sum(inputs)
        target = np.zeros(size, np.uint8)
        while not target[0]:  # the first byte counts the ranks that have seen that file
            source += 1
            expected += ranks
            source[0] = (self.options.folder / "stop").exists()
            buffers = POINTER(source.ctypes.data), POINTER(target.ctypes.data)
            self.call("ncclAllReduce", *buffers, SIZE(size), UINT8, SUM, self.comm, None)
            self.run_kernel(chunks_left=self.kernel.waiting() * 2 // 3)
            self.hold_if_asked()
            self.run_kernel()
            print("finished an AllReduce", flush=True)
            yield int(np.count_nonzero(target[1:] != expected[1:]))

    def enqueue(self, operation):
        """Has NCCL plan "AllReduce:BYTES" or the like. No kernel runs it, so it never ends."""
        name, size = operation.split(":")
        source, target = (ctypes.create_string_buffer(int(size)) for _ in range(2))
        self.buffers += [source, target]
        count = int(size) // (1 if name == "AllReduce" else self.options.ranks)
        reduction = () if name == "AllGather" else (SUM,)
        POINTER.in_dll(self.fake_gpu, "on_launch").value = address_of(self.ignore_launch)
        self.call(f"nccl{name}", source, target, SIZE(count), UINT8, *reduction, self.comm, None)

    def run(self, report):
        options = self.options
        spy = (
            SendSpy(self.network_table(), options.corrupt == options.rank) if options.spy else None
        )
        for number in range(options.communicators):
            self.create(number)
            report["sends_during_init"] = spy and spy.sends
            for size in options.sizes:
                started = time.monotonic()
                report["wrong"].append(self.all_to_all(size))
                print(f"exchanged {size} bytes in {time.monotonic() - started:.1f} s", flush=True)
                if options.kill is not None:
                    self.barrier(f"exchanged-{size}")
                    if options.kill == options.rank:
                        os.kill(os.getpid(), signal.SIGKILL)
            if options.all_reduce:
                report["wrong"] += self.all_reduce_until_stopped(options.all_reduce)
            report["traffic_classes"] = traffic_classes()
            for operation in options.enqueue:
                self.enqueue(operation)
            if options.enqueue:
                self.barrier(f"enqueued-{number}")
            self.call("ncclCommAbort" if options.enqueue else "ncclCommDestroy", self.comm)
            self.comm = POINTER()
            report["communicators"] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="shared by the job's ranks")
    parser.add_argument("--fake-gpu", required=True)
    parser.add_argument("--library", type=Path)
    parser.add_argument("--sizes", type=int, nargs="*", default=[], help="bytes to each rank")
    parser.add_argument("--all-reduce", type=int, help="sum this many bytes, again and again")
    parser.add_argument("--enqueue", nargs="*", default=[], help="collectives, as AllReduce:1024")
    parser.add_argument("--communicators", type=int, default=1, help="made one after another")
    parser.add_argument("--traffic-class", type=int)
    parser.add_argument("--poll-seconds", type=float, default=0.0005)
    parser.add_argument("--spy", action="store_true", help="count the network's sends")
    parser.add_argument("--corrupt", type=int, help="with --spy, this rank flips one bit it sends")
    parser.add_argument("--kill", type=int, help="this rank dies after the first exchange")
    options = parser.parse_args()

    rank = Rank(options)
    report = {"release": rank.nccl.release, "communicators": 0, "wrong": [], "result": 0}
    try:
        rank.run(report)
    except NcclError as error:
        report["result"], report["error"] = error.args
        if rank.comm:
            rank.call("ncclCommAbort", rank.comm)
    report["chunks"] = rank.kernel.chunks
    (options.folder / f"report-{options.rank}.json").write_text(json.dumps(report))
    return rank


if __name__ == "__main__":
    keeps_callbacks_alive = main()
