"""Publishers that share a thread, as those of Ray's objects do."""

import os
import threading

import numpy as np
import pytest

import uccl_py


def pull(publisher):
    with uccl_py.Subscriber(publisher.handle) as subscriber:
        return int(subscriber.pull(0, timeout=60)["number"])


def test_beside__many_cost_no_threads_or_descriptors_and_close_one_by_one():
    with uccl_py.Publisher() as host:
        before = threading.active_count(), len(os.listdir("/proc/self/fd"))
        guests = [uccl_py.Publisher(beside=host) for _ in range(200)]
        for number, guest in enumerate(guests):
            guest.publish({"number": np.array(number)}, 0)
        assert threading.active_count() <= before[0]
        assert len(os.listdir("/proc/self/fd")) <= before[1] + 1
        assert pull(guests[7]) == 7
        guests[7].close()
        with pytest.raises(uccl_py.PeerError):
            pull(guests[7])
        assert pull(guests[199]) == 199
    with pytest.raises(uccl_py.ClosedError):
        guests[0].withdraw()
    guests[0].close()


def test_beside__takes_no_settings():
    with uccl_py.Publisher() as host, pytest.raises(uccl_py.UsageError, match="beside"):
        uccl_py.Publisher(beside=host, wire="udp")
