"""AllReduce on GPU memory between two hosts with two NICs each, while NICs fail."""

import itertools
import threading

import numpy as np
import pytest

from support.fake_arrays import Tensor
from support.ranks import eventually, run_job

COUNT = 1 << 19
HOSTS = ("=fake0,fake1", "=fake2,fake3")
VICTIMS = {"first": [0], "second": [2], "both": [0, 2]}


class Rank:
    def __init__(self, machine, comm):
        self.cuda, self.comm, self.calls = machine.cuda, comm, 0
        self.array = Tensor(self.cuda, np.zeros(COUNT, np.int32))

    def reduce(self):
        """Each call has other values, so that a stale or a late chunk shows."""
        self.calls += 1
        values = np.arange(COUNT, dtype=np.int32) + self.calls
        self.array.fill(values * (1 + self.comm.rank))
        self.comm.all_reduce(self.array)
        assert np.array_equal(self.array.synchronize().peek(), 3 * values)

    def reduce_until(self, condition):
        """Goes on until the condition holds at both ranks."""
        self.reduce()
        while not self.comm.all_reduce(np.array([int(condition())]), "min")[0]:
            self.reduce()

    def routes(self):
        (peer,) = self.comm.stats()["peers"]
        return sorted((route["device"], route["address"]) for route in peer["routes"])

    def reduce_through(self, nics, *faults):
        """Cuts the first NIC in the middle of a call, and then gives them all the faults."""

        def follow():
            eventually(lambda: nics[0].cut)
            for nic, fault in itertools.product(nics, faults):
                setattr(nic, fault, 1)

        follower = threading.Thread(target=follow)
        follower.start()
        if self.comm.rank == 0:
            nics[0].cut_after = 5
        self.reduce_until(lambda: not follower.is_alive())


def run(machine, body, **settings):
    run_job(
        lambda comm: body(Rank(machine, comm)),
        2,
        settings=lambda rank: {"hca": HOSTS[rank]},
        qps_per_peer=4,
        link_rate="1 Gbit/s",  # at the rate that the stand-in claims, one NIC would take it all
        **settings,
    )
    assert [nic.access_errors for nic in machine.nics] == [0] * 4


@pytest.mark.parametrize("fault", ["cut", "down"])
@pytest.mark.parametrize("where", VICTIMS)
def test_cut__traffic_moves_to_the_spare_and_back(machine, where, fault):
    machine.equip("peermem" if fault == "cut" else "dmabuf", 4)
    victims = [machine.nics[index] for index in VICTIMS[where]]
    spares = [machine.nics[index + 1] for index in VICTIMS[where]]

    def body(rank):
        rank.reduce()
        usual = rank.routes()
        assert [nic.rc_qps_peak for nic in machine.nics[1::2]] == [0, 0]
        rank.comm.barrier()
        rank.reduce_through(victims, fault)
        rank.reduce()
        assert all(nic.writes > 0 and nic.reads > 0 for nic in spares)
        assert rank.routes() != usual
        rank.comm.barrier()
        for nic in victims:
            nic.cut = nic.down = 0
        rank.reduce_until(lambda: rank.routes() == usual)
        eventually(lambda: not any(nic.rc_qps for nic in machine.nics[1::2]))
        before = [(nic.writes, nic.reads) for nic in machine.nics[1::2]]
        rank.reduce()
        assert before == [(nic.writes, nic.reads) for nic in machine.nics[1::2]]

    run(machine, body, device=0)
    assert "has moved from" in machine.log()
    assert "has moved back to" in machine.log()
    assert not any(nic.regions or nic.queues or nic.ahs for nic in machine.nics)


@pytest.mark.parametrize(("where", "fault"), [("first", "cut"), ("both", "down")])
def test_cut__of_one_stripe_on_isolated_rails(machine, where, fault):
    machine.equip("peermem", 4)
    victims = [machine.nics[index] for index in VICTIMS[where]]
    machine.nics[1].rail = machine.nics[3].rail = 1

    def body(rank):
        rank.reduce_until(lambda: all(nic.writes and nic.reads for nic in machine.nics))
        usual = rank.routes()
        assert len(usual) == 2
        rank.reduce_through(victims, fault)
        rank.reduce_until(lambda: rank.routes() == usual[1:])
        written = machine.nics[0].writes
        for nic in victims:
            nic.cut = nic.down = 0
        rank.reduce_until(lambda: rank.routes() == usual and machine.nics[0].writes > written)

    run(machine, body, device="all")
    assert "cannot reach" not in machine.log()


@pytest.mark.parametrize("faults", [["failed"], ["failed", "removed"]], ids=["fatal", "removed"])
@pytest.mark.parametrize("device", [0, "all"])
def test_dead_device__is_outlived(machine, device, faults):
    machine.equip("peermem", 4)

    def body(rank):
        rank.reduce()
        rank.reduce_through(machine.nics[:1], *faults)
        rank.array = Tensor(machine.cuda, np.zeros(COUNT, np.int32))  # a new registration
        rank.reduce()

    run(machine, body, device=device)
    assert machine.log().count("goes on with its other ports") == 1
    assert "stays pinned" not in machine.log()
