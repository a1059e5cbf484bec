"""Ranks with two NICs, while their hosts' links and routes change. Counters show what is used."""

import time

import numpy as np

import uccl_py
from python.test_addresses import bytes_sent
from support.cluster import HEAD, in_cluster, ip, on_hosts
from support.ranks import TIMEOUT

SIZE = 30_000
SLOW = {"nics": 2, "rate": "50Mbit/s"}  # so that the links are the limit, and not the CPU


def first_route(host):
    return f"198.18.0.0/15 via 198.18.{host}.2 metric 0"


def reduce_until(comm, wanted):
    """Reduces until the share that rank 1 sends by eth1 is as wanted, three times in a row."""
    deadline, streak = time.monotonic() + TIMEOUT / 2, 0
    while streak < 3:
        assert time.monotonic() < deadline
        before = bytes_sent()
        for _ in range(4):
            assert (comm.all_reduce(np.full(SIZE, comm.rank + 1)) == 3).all()
        sent = {name: total - before[name] for name, total in bytes_sent().items()}
        met = comm.rank == 1 and wanted(sent["eth1"] / (sent["eth0"] + sent["eth1"]))
        streak = streak + 1 if comm.all_reduce(np.array([int(met)]))[0] else 0


def test_link_down__traffic_moves_to_the_spare_and_back(capfd):
    def body(rank):
        with uccl_py.Communicator(rank, 2, HEAD, device="eth0", timeout=TIMEOUT) as comm:
            reduce_until(comm, lambda share: share < 0.01)
            if rank == 1:
                ip("host1", "link set eth0 down")
            reduce_until(comm, lambda share: share == 1)
            if rank == 1:
                ip("host1", "link set eth0 up", f"route add {first_route(1)}")
            reduce_until(comm, lambda share: share < 0.01)
            return comm.stats()["failbacks"] > 0

    assert in_cluster(lambda fabric: on_hosts([0, 1], body), **SLOW)[1] is True
    assert "has moved from eth0 -> 198.18.0.1 to eth1" in capfd.readouterr().err


def test_a_better_route_by_another_nic__does_not_take_a_stripe_away():
    def body(rank):
        with uccl_py.Communicator(rank, 2, HEAD, device=["eth1", "eth0"], timeout=TIMEOUT) as comm:
            reduce_until(comm, lambda share: share > 0.99)
            ip(f"host{rank}", f"route add {first_route(rank)}")
            comm.barrier()
            reduce_until(comm, lambda share: 0.2 < share < 0.8)

    def experiment(fabric):
        for host in (0, 1):
            ip(f"host{host}", f"route del {first_route(host)}")
        return on_hosts([0, 1], body)

    assert in_cluster(experiment, **SLOW) == [None, None]


def test_a_warning_about_one_port__names_it(capfd):
    def body(rank):
        with uccl_py.Communicator(rank, 2, HEAD, device="all", timeout=TIMEOUT) as comm:
            reduce_until(comm, lambda share: 0.2 < share < 0.8)
            if rank == 1:
                ip("host1", "rule add from 198.18.1.5 prohibit")
            reduce_until(comm, lambda share: share < 0.01)

    assert in_cluster(lambda fabric: on_hosts([0, 1], body), **SLOW) == [None, None]
    assert "host1/eth1 cannot send to" in capfd.readouterr().err


def test_a_stripe_that_never_connects__is_named_once(capfd):
    def body(rank):
        with uccl_py.Communicator(rank, 2, HEAD, device="all", timeout=TIMEOUT) as comm:
            end = time.monotonic() + 2.5
            while comm.all_reduce(np.array([int(time.monotonic() < end)]))[0]:
                assert (comm.all_reduce(np.full(SIZE, rank + 1)) == 3).all()

    def experiment(fabric):
        ip("host1", "rule add from 198.18.1.5 blackhole")
        return on_hosts([0, 1], body)

    assert in_cluster(experiment, **SLOW) == [None, None]
    (line,) = (each for each in capfd.readouterr().err.splitlines() if "reaches no port" in each)
    assert "eth1 reaches no port of host0/eth0" in line
