"""Closing queue pairs is slow, and holds up only the flow whose memory they could touch."""

import threading

import numpy as np
import pytest

import uccl_py
from support.fake_arrays import Tensor


@pytest.mark.parametrize("ending", ["close", "cancel"])
def test_teardown__blocks_no_other_flow_or_thread(machine, ending):
    out, into = machine.flow("peermem", qps_per_peer=1)
    with machine.endpoint.listen() as listener:
        other_out, other_into = machine.endpoint.connect(listener.handle), listener.accept()
    array = Tensor(machine.cuda, np.zeros(8192, np.uint8))
    out.isend(bytes(8192))
    into.recv(array)
    dma_pending, notice = into.irecv(array), out.isend(b"", 1)

    machine.nic.command_microseconds = 1_500_000
    closer = threading.Thread(target=into.close if ending == "close" else dma_pending.cancel)
    closer.start()
    with pytest.raises(uccl_py.PeerError):
        notice.wait()
    for _ in range(3):
        receive, send = other_into.irecv(bytearray(1)), other_out.isend(b"x")
        while not (receive.test() and send.test()):
            pass
    assert not dma_pending.test()
    assert closer.is_alive()

    machine.nic.command_microseconds = 0
    closer.join()
    with pytest.raises((uccl_py.ClosedError, uccl_py.PeerError)):
        dma_pending.test()
