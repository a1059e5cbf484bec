"""NCCL's logger can block for ever: it writes to standard output, which may be a full pipe."""

import ctypes
import os
import threading
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

from nccl.contract.connections import until
from nccl.contract.setups import PLAIN, under
from nccl.tuner_calls import LOGGER
from uccl_bench.nccl.proxy_emulator.net import HANDLE_BYTES

INVALID_ARGUMENT = 4
ENTRIES = {"init": 1, "getProperties": 3, "listen": 4, "closeListen": 16, "finalize": 20}


@under(PLAIN)
def test_logger__that_blocks_holds_up_no_call_and_later_gets_the_last_lines(rig):
    may_write, lines = threading.Event(), []
    logger = LOGGER(lambda *given: may_write.wait() and lines.append(given[5].decode()))
    table = (c_void_p * 22).from_address(rig.table().address)

    def call(name, *arguments):
        return ctypes.CFUNCTYPE(c_int)(table[ENTRIES[name]])(*arguments)

    os.environ["NCCL_IB_AR_THRESHOLD"] = "0"
    context, listener, handle = c_void_p(), c_void_p(), ctypes.create_string_buffer(HANDLE_BYTES)
    assert call("init", byref(context), c_uint64(1), None, logger, None) == 0
    assert call("listen", context, 0, handle, byref(listener)) == 0
    for device in range(1, 2001):
        assert call("getProperties", device, c_char_p(bytes(256))) == INVALID_ARGUMENT
    assert call("closeListen", listener) == call("finalize", context) == 0
    assert not lines

    may_write.set()
    until(lambda: lines and "no device 2000" in lines[-1])
    first, notice, *kept = lines
    assert "NCCL_IB_AR_THRESHOLD" in first
    starts = [line.partition(". ")[0] for line in kept]
    assert starts == [f"there is no device {n}: init found 1" for n in range(1489, 2001)]
    assert notice.startswith("1490 lines of this log were lost")  # two of them from start-up
