"""No step of a trainer, and no next pull of a relay, makes mixed weights pass for a version."""

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT
from weights.rig import MIB, blank, bytes_sent, model, same


def step(tensors):
    for array in tensors.values():
        array.view(np.uint32)[:] += 1


def start_pulls(rig, gate, publisher, tensors, count=3):
    """Workers in one chain, each held up in the middle of a pull of version 1."""
    subscribers, pulls = [rig.subscriber(publisher) for _ in range(count)], []
    for relays, subscriber in enumerate(subscribers):
        pulls.append(rig.pool.submit(subscriber.pull, 1, blank(tensors)))
        gate.until(1, relays)
    return subscribers, pulls


@pytest.mark.parametrize(
    ("check", "how", "why"),
    [
        (False, "withdraw", "has withdrawn it"),
        (False, "close", "has gone"),
        (False, "publish", "version 2 has replaced it"),
        (True, "nothing", "changed 'layer0' after publishing it"),
        (True, "publish", "changed 'layer0' after publishing it"),
    ],
)
def test_step__fails_the_pulls_under_way(rig, gate, check, how, why):
    tensors = model()
    publisher, _ = rig.pair(tensors, check=check)
    _, pulls = start_pulls(rig, gate, publisher, tensors)
    if how == "withdraw":
        assert publisher.withdraw() == 3
    elif how == "close":
        publisher.close()
    step(tensors)
    if how == "publish":
        publisher.publish(tensors, 2)
    gate.set()
    for pull in pulls:
        with pytest.raises(uccl_py.IncompleteError, match=f"`into` is incomplete: .*{why}"):
            pull.result(TIMEOUT)


def test_check__notices_one_bit_outside_what_has_gone(rig):
    tensors = model()
    _, subscriber = rig.pair(tensors)
    tensors["layer5"].view(np.uint8)[300, 77] ^= 1
    assert same(subscriber.pull(1, names=["layer4"]), {"layer4": tensors["layer4"]})
    with pytest.raises(uccl_py.IncompleteError, match="changed 'layer5'"):
        dict(subscriber.stream(1, slices={"layer5": np.s_[:, 19:20]}))
    with pytest.raises(uccl_py.VersionError, match="call withdraw"):
        subscriber.pull(1)


def test_publish__of_other_tensors_lets_earlier_pulls_finish(rig, gate):
    tensors = model()
    publisher, _ = rig.pair(tensors)
    _, pulls = start_pulls(rig, gate, publisher, tensors)
    publisher.publish(model(seed=2), 2)
    gate.set()
    assert all(same(pull.result(TIMEOUT), tensors) for pull in pulls)


def test_withdraw__can_wait_for_pulls_and_then_refuses_more(rig, gate):
    tensors = model()
    publisher, late = rig.pair(tensors)
    _, pulls = start_pulls(rig, gate, publisher, tensors)
    withdrawing = rig.pool.submit(publisher.withdraw, TIMEOUT)
    gate.set()
    assert withdrawing.result(TIMEOUT) == 0
    assert all(same(pull.result(TIMEOUT), tensors) for pull in pulls)
    with pytest.raises(uccl_py.VersionError, match="withdrawn"):
        late.pull(1)


def test_relays__spare_the_trainer(rig, gate, monkeypatch):
    monkeypatch.setattr("uccl_py._weights.pull._GRACE_SECONDS", TIMEOUT)
    tensors = model()
    publisher, _ = rig.pair(tensors)
    subscribers, pulls = start_pulls(rig, gate, publisher, tensors, 5)
    gate.set()
    assert all(same(pull.result(TIMEOUT), tensors) for pull in pulls)
    assert [round(bytes_sent(each) / MIB) for each in (publisher, *subscribers)] == [4] * 5 + [0]


def test_relay__that_goes_on_to_the_next_version_passes_none_of_it_on(rig, gate):
    tensors, into = model(), blank(model())
    publisher, relay = rig.pair(tensors)
    first = rig.pool.submit(relay.pull, 1, into)
    gate.until(1)
    lagging = rig.subscriber(publisher).stream(1, buffer_bytes=0)
    found = rig.pool.submit(next, lagging)
    gate.until(1, relays=1)
    gate.set()
    assert same(first.result(TIMEOUT), tensors)
    publisher.publish(later := model(seed=2), 2)
    assert same(relay.pull(2, into), later)
    assert same(dict([found.result(TIMEOUT), *lagging]), tensors)


def test_relay__that_streams_is_left_when_its_caller_pauses(rig):
    tensors = model()
    publisher, relay = rig.pair(tensors)
    paused = relay.stream(1, buffer_bytes=0)
    found = [next(paused)]
    assert same(rig.subscriber(publisher).pull(1), tensors)
    assert same(dict([*found, *paused]), tensors)


def test_relay__with_tied_tensors_feeds_no_worker_without(rig, gate):
    tensors = model()
    publisher, relay = rig.pair(tensors)
    tied = blank(tensors)
    tied["layer1"] = tied["layer0"]
    pulls = [rig.pool.submit(relay.pull, 1, tied)]
    gate.until(1)
    pulls.append(rig.pool.submit(rig.subscriber(publisher).pull, 1, blank(tensors)))
    gate.until(2)
    gate.set()
    assert same(pulls[1].result(TIMEOUT), tensors)
    assert gate.relays == 0
