import time

import numpy as np

import uccl_py
from support.ranks import TIMEOUT, eventually, run_job


def test_idle_engine__uses_under_one_percent_of_a_core():
    def body(comm):
        listener = comm.endpoint.listen()
        handles = comm.all_gather(np.frombuffer(listener.handle, np.uint8)).reshape(2, -1)
        handle = handles[1 - comm.rank].tobytes()
        with comm.endpoint.connect(handle), listener.accept(TIMEOUT) as flow:
            flow.irecv(bytearray(1 << 20))
            comm.barrier()
            time.sleep(0.5)
            before = time.process_time()
            time.sleep(3)
            used = time.process_time() - before
            comm.barrier()
        return used / 3

    assert max(run_job(body, 2)) < 0.01


def test_background_thread__moves_data_while_callers_are_away():
    with uccl_py.Endpoint("udp") as endpoint, endpoint.listen() as listener:
        out, into = endpoint.connect(listener.handle), listener.accept()
        message = bytes(range(256)) * 20_000
        into.irecv(buffer := bytearray(len(message)))
        out.isend(message)
        eventually(lambda: buffer == message)
