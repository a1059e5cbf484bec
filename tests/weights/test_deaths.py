"""Workers and trainers that are killed or stopped in the middle of a pull."""

import os
import signal

import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, eventually, fork
from uccl_py._weights import stripe
from weights.rig import blank, model, same

TENSORS = model()


@pytest.mark.parametrize(
    ("place", "blow"), [(0, "SIGKILL"), (1, "SIGKILL"), (2, "SIGKILL"), (1, "SIGSTOP")]
)
def test_worker__its_end_disturbs_nobody(rig, gate, monkeypatch, place, blow):
    ours, theirs = fork.Pipe()

    def victim():
        uccl_py.Subscriber([theirs.recv_bytes()]).pull(1)

    with Child(victim) as child:
        publisher, _ = rig.pair(TENSORS)
        pulls = []
        for position in range(3):
            if position == place:
                ours.send_bytes(publisher.handle)
            else:
                pulls.append(rig.pool.submit(rig.subscriber(publisher).pull, 1, blank(TENSORS)))
            eventually(lambda: len(publisher._server.latest._seats) > position)  # noqa: B023
        gate.until(1)
        os.kill(child.pid, getattr(signal, blow))
        monkeypatch.setattr(stripe, "_SILENT_BEATS_MAX", 2)
        gate.set()
        assert all(same(pull.result(TIMEOUT), TENSORS) for pull in pulls)
        # A stopped worker is still pulling, and yet the trainer gets its tensors back.
        if blow == "SIGSTOP":
            assert publisher.withdraw() >= 1
        else:
            assert publisher.withdraw(TIMEOUT) == 0


def test_trainer__its_death_fails_every_pull(rig, gate):
    ours, theirs = fork.Pipe()

    def trainer():
        with uccl_py.Publisher() as publisher:
            publisher.publish(TENSORS, 1)
            theirs.send_bytes(publisher.handle)
            theirs.recv_bytes()

    with Child(trainer) as child:
        handle = ours.recv_bytes()
        pulls = [rig.pool.submit(rig.subscriber(handle).pull, 1, blank(TENSORS)) for _ in range(3)]
        gate.until(0, relays=2)
        os.kill(child.pid, signal.SIGKILL)
        for pull in pulls:
            with pytest.raises(uccl_py.IncompleteError, match="publisher 0 has gone"):
                pull.result(TIMEOUT)
