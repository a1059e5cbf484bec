"""A host that is late is never taken for a small MTU, a dead or slow path, or a broken link."""

import itertools
import os
import signal
import threading
import time
from contextlib import ExitStack, closing

import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, fork
from uccl_bench.doctor import probes

WAIT = 0.3
MTUS = [1100, 2200, 4200]


def engine(**settings):
    return uccl_py.Endpoint("udp", **probes.own_engine(**settings))


class Remote:
    """A responder in another process, which can be stopped."""

    def __init__(self, pid, handle):
        self.pid, self.handle, self.timers = pid, handle, []

    def stop(self, seconds=None):
        os.kill(self.pid, signal.SIGSTOP)
        if seconds:
            self.timers.append(threading.Timer(seconds, os.kill, (self.pid, signal.SIGCONT)))
            self.timers[-1].start()

    def prober(self, stops):
        """Its first engine with the settings `stops` pauses the responder beyond the wait."""
        once = threading.Lock()

        def opener(**settings):
            endpoint = engine(**settings)
            if stops.items() <= settings.items() and once.acquire(blocking=False):
                self.stop(1.5 * WAIT)
            return endpoint

        return probes.Prober(opener, self.handle, WAIT, engines=4)


@pytest.fixture
def remote():
    ours, theirs = fork.Pipe()

    def respond():
        theirs.send(probes.Responder(engine()).handle)
        time.sleep(TIMEOUT)

    with Child(respond) as child:
        yield (remote := Remote(child.pid, ours.recv()))
        for timer in remote.timers:
            timer.join()


def test_mtu__a_late_answer_is_not_a_smaller_one(remote):
    assert remote.prober({"mtu": 4200}).largest_mtu(MTUS) == 4200


def test_mtu__a_host_that_stops_answering_gives_no_figure(remote):
    remote.stop()
    with pytest.raises(TimeoutError):
        probes.Prober(engine, remote.handle, 0.01, engines=4).largest_mtu(MTUS)


def test_paths__a_late_answer_is_not_a_dead_one(remote):
    with engine() as warm:
        assert None not in remote.prober({"paths": 1}).sample_paths(2, 4200, warm)


def test_reach__a_late_answer_counts(remote):
    with engine() as endpoint:
        remote.stop(1.5 * WAIT)
        assert probes.reachable([(endpoint, remote.handle)], WAIT) == [True]


def test_speed__a_busy_spell_slows_no_path_and_hides_no_slow_one():
    noise = itertools.cycle([9, 1, 5, 7, 1.2, 1, 1.1])
    machine = {"load": 1}

    def path(seconds):
        return lambda: seconds * machine["load"] * next(noise)

    samples = []
    with closing(probes._Stopwatch()) as stopwatch:
        for seconds, load in [(0.2, 1), (0.01, 8), (0.01, 1), (0.01, 8), (0.1, 8), (0.01, 1)]:
            machine["load"] = load
            samples.append(stopwatch.time(path(seconds), ExitStack()))
    times = [seconds() for seconds in samples]
    assert [each > 0.03 for each in times] == [True, False, False, False, True, False]
    assert len(probes.slowdowns(times)) == 2
