"""Negative controls: the proxy emulator must catch a plugin that is wrong in each of these ways."""

import ctypes
import os
import re
import time
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p

import pytest

from nccl.contract.connections import drive, until
from nccl.contract.setups import ADDRESS, PLAIN, SOCKET, Setup, under
from uccl_bench.errors import BenchError
from uccl_bench.nccl.library import Table
from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.nccl.proxy_emulator.net import Buffer
from uccl_bench.nccl.proxy_emulator.replay import Options
from uccl_bench.nccl.proxy_emulator.traffic import Protocol, Transfer

ISEND, IRECV, TEST = 10, 11, 13
PROTOTYPES = {
    ISEND: CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p, c_void_p),
    IRECV: CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_void_p), *[c_void_p] * 5),
    TEST: CFUNCTYPE(c_int, c_void_p, POINTER(c_int), POINTER(c_int)),
}
SIZE, MESSAGES = 4096, 20


def byte_at(address):
    return ctypes.c_ubyte.from_address(address)


def run_with(rig, rank, entry, wrapper, protocol=Protocol.SIMPLE, gpu_thread=True):
    """Sends from rank 0 to rank 1, with `wrapper(real, call number, *arguments)` as one entry."""
    tables = [rig.table(0), rig.table(1)]
    entries = (c_void_p * 22).from_buffer_copy(ctypes.string_at(tables[rank].address, 22 * 8))
    real, calls = PROTOTYPES[entry](entries[entry]), iter(range(1 << 60))
    replacement = PROTOTYPES[entry](lambda *arguments: wrapper(real, next(calls), *arguments))
    entries[entry] = ctypes.cast(replacement, c_void_p)
    tables[rank] = Table(ctypes.addressof(entries), tables[rank].version)

    def work(communicator, barrier):
        communicator.timeout = 20
        sending, room = communicator.rank == 0, traffic.STEP_BYTES[protocol]
        transfers = [Transfer(sending, int(sending), 0, protocol, room, [SIZE] * MESSAGES)]
        communicator.connect(transfers)
        outcome = communicator.run(transfers, Options(gpu_thread=gpu_thread, idle_seconds=1e-5))
        barrier()
        return outcome.wrong - outcome.stray, outcome.stray

    return rig.ranks(2, work, tables)[1]


@under(PLAIN, SOCKET)
@pytest.mark.parametrize("gpu_thread", [True, False])
def test_control__one_flipped_bit(rig, gpu_thread):
    def isend(real, call, comm, data, *others):
        if call == MESSAGES - 1:
            byte_at(data + 1234).value ^= 0x10
        return real(comm, data, *others)

    assert run_with(rig, 0, ISEND, lambda real, call, *arguments: real(*arguments)) == (0, 0)
    assert run_with(rig, 0, ISEND, isend, gpu_thread=gpu_thread) == (1, 0)


@under(PLAIN)
@pytest.mark.parametrize("protocol", [Protocol.LL, Protocol.LL128])
def test_control__flag_visible_before_its_data(rig, protocol):
    def irecv(real, call, comm, count, data, *others):
        if call == 0:
            flag_at, width = (4, 4) if protocol is Protocol.LL else (120, 8)
            ctypes.memmove(data[0] + flag_at, (1).to_bytes(8, "little"), width)
            time.sleep(0.5)  # the GPU is polling this line
        return real(comm, count, data, *others)

    wrong, _ = run_with(rig, 1, IRECV, irecv, protocol)
    assert wrong > 0


@under(PLAIN)
@pytest.mark.parametrize("bad_call", [0, MESSAGES - 1], ids=["slot reused", "slot left"])
def test_control__write_past_the_message(rig, bad_call):
    def irecv(real, call, comm, count, data, *others):
        if call == bad_call:
            byte_at(data[0] + SIZE).value = 0
        return real(comm, count, data, *others)

    wrong, stray = run_with(rig, 1, IRECV, irecv)
    assert wrong == 0
    assert stray > 0


@under(PLAIN)
def test_control__wrong_size_reported(rig):
    def test(real, call, request, done, sizes):
        result = real(request, done, sizes)
        sizes[0] -= done[0]
        return result

    with pytest.raises(BenchError, match="wrong size"):
        run_with(rig, 1, TEST, test)


@under(PLAIN)
def test_control__done_left_unwritten(rig):
    with pytest.raises(BenchError, match=r"left \*done unwritten"):
        run_with(rig, 0, TEST, lambda *arguments: 0)


def sanitizer_report(rig, misuse):
    report = rig.folder / "report.txt"
    if not (child := os.fork()):
        try:
            os.dup2(os.open(report, os.O_WRONLY | os.O_CREAT), 2)
            misuse(*rig.connect())
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] != 0
    return report.read_text()


@under(ADDRESS)
def test_control__address_sanitizer_sees_into_the_plugin(rig):
    def post_freed_memory(sender, receiver):
        libc = ctypes.CDLL(None)
        libc.malloc.restype = c_void_p
        address = libc.malloc(SIZE)
        libc.free(c_void_p(address))
        receiver.receive(Buffer(address, SIZE, 0, receiver.mhandle))
        sender.put(0, bytes(SIZE))
        drive(sender, receiver)

    assert re.search(r"(?s)use-after-free.*ordered_copy", sanitizer_report(rig, post_freed_memory))


@under([Setup(sanitizer="thread")])
def test_control__thread_sanitizer_sees_into_the_plugin(rig):
    def write_without_testing(sender, receiver):
        receiver.receive(receiver.buffer(0, SIZE))
        sender.put(0, bytes(SIZE))
        assert receiver.post()
        assert sender.post()
        until(lambda: receiver.bytes[SIZE - 1] == 0)
        ctypes.memset(receiver.memory.address, 1, SIZE)

    assert re.search(r"(?s)data race.*ordered_copy", sanitizer_report(rig, write_without_testing))
