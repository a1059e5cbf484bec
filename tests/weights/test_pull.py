"""What a pull gives, what it refuses, and what it costs."""

import asyncio
import gc
import os
import signal
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, Child, eventually
from uccl_py import Shard
from uccl_py._weights import plan
from weights.rig import MIB, Rig, blank, bytes_sent, model, noise, same


def test_pull__all_some_or_slices(rig):
    tensors = model(3) | {"scalar": np.array(2.5), "empty": np.ones((0, 3)), 'a "b"\n': noise(5)}
    publisher, subscriber = rig.pair(tensors)
    assert len(publisher.handle) < 1024
    into = blank(tensors)
    assert subscriber.pull(version=1, into=into) is into
    assert same(into, tensors)
    assert same(subscriber.pull(), tensors)
    assert (publisher.version, subscriber.version) == (1, 1)
    cut = {"layer1": np.s_[..., -7:], "layer2": np.s_[5:9]}
    expected = {name: tensors[name][each] for name, each in cut.items()}
    assert same(subscriber.pull(names=cut, slices=cut), expected)
    assert same(subscriber.pull(into=blank(expected), slices=cut), expected)
    assert subscriber.pull(names=[]) == {}
    publisher.wait(5, TIMEOUT)
    with pytest.raises(uccl_py.WaitTimeoutError, match="5 of 6 pulls"):
        publisher.wait(6, 0)


def test_pull__follows_a_layout_that_changes(rig):
    tensors = model(3)
    publisher, subscriber = rig.pair(tensors)
    reordered, grown = dict(reversed(tensors.items())), tensors | {"layer1": noise((9, 9))}
    for version, each in enumerate([tensors, reordered, grown, tensors], 2):
        publisher.publish(each, version)
        assert same(subscriber.pull(version), each)


@pytest.mark.parametrize("share", [False, True])
def test_pull__every_trainer_sends_its_share_of_whole_tensors(rig, share):
    tensors, publishers = model(6), [rig.publisher() for _ in range(3)]

    def through_one_buffer():
        buffer = np.empty_like(tensors["layer0"])
        for name, array in tensors.items():
            buffer[:] = array
            yield name, buffer

    for rank, publisher in enumerate(publishers):
        given = (through_one_buffer(), (rank, 3)) if share else (tensors, None)
        publisher.publish(given[0], 1, share=given[1])
    assert same(dict(rig.subscriber(*publishers).stream(1)), tensors)
    assert [round(bytes_sent(each) / MIB, 1) for each in publishers] == [1.0] * 3


def test_pull__waits_for_a_version_that_every_trainer_has(rig):
    first, second = rig.publisher(), rig.publisher()
    subscriber = rig.subscriber(first, second)
    first.publish({"a": np.array(2)}, 2)
    second.publish({"b": np.array(1)}, 1)
    with pytest.raises(uccl_py.WaitTimeoutError, match="did not offer a version in common"):
        subscriber.pull(timeout=0.1)
    pulls = [rig.pool.submit(subscriber.pull, version) for version in (None, 3)]
    second.publish({"b": np.array(3)}, 3)
    first.publish({"a": np.array(3)}, 3)
    assert [pull.result(TIMEOUT) for pull in pulls] == [{"a": 3, "b": 3}] * 2
    with pytest.raises(uccl_py.VersionError, match="it has published version 3"):
        subscriber.pull(2)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"weigth": np.zeros((4, 6))}, "the nearest name is 'weight'"),
        ({"weight": np.zeros((6, 4))}, r"float64 of shape \(6, 4\) in `into`"),
        ({"weight": np.zeros((4, 6), np.int64)}, "int64 of shape"),
        ({"weight": np.zeros((4, 6), ">f8")}, ">f8 of shape"),
        ({"weight": Shard(np.zeros((2, 6)), (8, 6), (0, 0))}, r"\(8, 6\) in `into`"),
        ({"half": np.zeros(8)}, r"no publisher has \[4:8\] of 'half'"),
    ],
)
def test_pull__a_mismatch_writes_nothing(rig, wrong, message):
    tensors = {"first": np.ones(9), "weight": np.ones((4, 6)), "half": Shard(np.ones(4), [8], [0])}
    into = {"first": np.zeros(9), **wrong}
    with pytest.raises(uccl_py.MismatchError, match=message):
        rig.pair(tensors)[1].pull(1, into)
    assert not into["first"].any()


def test_pull__trainers_must_agree(rig):
    publishers = [rig.pair({"w": np.ones(length)})[0] for length in (3, 4)]
    with pytest.raises(uccl_py.MismatchError, match="as a Shard or a DTensor"):
        rig.subscriber(*publishers).pull(1)


def test_arguments__bad_ones_are_named(rig):
    publisher, subscriber = rig.pair({"w": np.ones((4, 6))})
    refusals = {
        "not later than 1": lambda: publisher.publish({}, 1),
        "from 0 up": lambda: subscriber.pull(-1),
        "plain numbers": lambda: publisher.publish({"w": np.array([None])}, 2),
        "masked": lambda: publisher.publish({"w": np.ma.ones(2)}, 2),
        "given twice": lambda: publisher.publish([("w", np.ones(2))] * 2, 2),
        "does not fit": lambda: publisher.publish({"w": Shard(np.ones(4), [6], [3])}, 2),
        "number of trainers": lambda: publisher.publish({}, 2, share=(2, 2)),
        "is a str": lambda: publisher.publish({"w": "text"}, 2),
        "read-only": lambda: subscriber.pull(1, {"w": np.broadcast_to(1.0, (4, 6))}),
        "no block": lambda: subscriber.pull(1, slices={"w": np.s_[::2]}),
        "list of names": lambda: subscriber.pull(1, names="w"),
        "library is one of": lambda: subscriber.pull(1, library="jax"),
        "timeout must be": lambda: subscriber.pull(1, timeout=-1),
        "no handles": lambda: uccl_py.Subscriber([]),
        "no Publisher.handle": lambda: uccl_py.Subscriber([b"junk"]),
        "unchanged": lambda: uccl_py.Subscriber([publisher.handle[:-9]]),
    }
    for message, call in refusals.items():
        with pytest.raises((uccl_py.UsageError, TypeError), match=message):
            call()
    assert subscriber.pull(1)["w"].sum() == 24


def test_publisher__outlives_a_peer_that_talks_nonsense(rig):
    publisher, subscriber = rig.pair({"w": np.ones(3)})
    with uccl_py.Endpoint() as endpoint, endpoint.connect(publisher.handle[5:]) as flow:
        flow.send(b"no handle", timeout=TIMEOUT)
        with pytest.raises(uccl_py.PeerError):
            flow.send(b"", timeout=TIMEOUT)
    assert subscriber.pull(1)["w"].sum() == 3


def test_async__forms_leave_the_loop_free(rig):
    tensors, publisher = model(), rig.publisher()
    subscriber = rig.subscriber(publisher)

    async def collect():
        return {name: array async for name, array in subscriber.stream_async(1)}

    async def main():
        pulls = asyncio.gather(subscriber.pull_async(1, blank(tensors)), collect())
        await asyncio.sleep(0.01)
        await publisher.publish_async(tensors, 1)
        await publisher.wait_async(2)
        assert await publisher.withdraw_async(TIMEOUT) == 0
        return await pulls

    assert all(same(each, tensors) for each in asyncio.run(main()))


@pytest.mark.parametrize("how", ["cancel", "timeout", "close"])
def test_pull__once_it_has_ended_nothing_more_is_written(rig, gate, how):
    tensors = model()
    (publisher, subscriber), into = rig.pair(tensors), blank(tensors)

    async def main():
        task = asyncio.create_task(subscriber.pull_async(1, into, timeout=timeout))
        if how != "timeout":
            await asyncio.to_thread(gate.until, 1)
            (task.cancel if how == "cancel" else subscriber.close)()
        return (await asyncio.gather(task, return_exceptions=True))[0]

    timeout = 0.1 if how == "timeout" else None
    while isinstance(error := asyncio.run(main()), uccl_py.WaitTimeoutError):
        timeout *= 2  # On a busy machine it had not begun.
    assert isinstance(error, asyncio.CancelledError) or "`into` is incomplete" in str(error)
    assert subscriber.version is None
    gate.set()
    assert same(rig.subscriber(publisher).pull(1), tensors)
    assert not into["layer7"].any()


def test_pull__ctrl_c_ends_it_and_the_next_works():
    def main():
        with Rig() as rig:
            publisher, subscriber = rig.pair({"w": np.ones(3)})
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                subscriber.pull(2)
            publisher.publish({"w": np.full(3, 2)}, 2)
            return subscriber.pull(2)["w"].sum()

    with Child(main) as child:
        assert child.result() == 6


def test_fork__a_child_is_refused(rig):
    with Child(rig.pair({"w": np.ones(3)})[1].pull) as child:
        assert "forked" in str(child.outcome())


def test_tensors__are_let_go_without_the_garbage_collector(rig):
    tensors = model()
    gc.disable()
    try:
        publisher, subscriber = rig.pair(tensors)
        pulled = [rig.pool.submit(each.pull, 1) for each in (subscriber, rig.subscriber(publisher))]
        pulled = [each.result() for each in pulled]
        held = [weakref.ref(each["layer3"]) for each in pulled]
        held.append(weakref.ref(tensors["layer3"].base))
        publisher.withdraw()
        del tensors, pulled
        eventually(lambda: not any(each() is not None for each in held))
    finally:
        gc.enable()


def test_cost__grows_in_proportion_to_the_tensors():
    """Counts Python's calls on every thread, which a busy machine hardly changes."""

    def calls(count):
        tensors, made = {f"t{n}": np.ones((2, 8)) for n in range(count)}, [0]
        into = blank(tensors)

        def tick(*_):
            made[0] += 1

        threading.setprofile(tick)
        sys.setprofile(tick)
        try:
            with Rig() as rig:
                rig.pair(tensors)[1].pull(1, into)
        finally:
            threading.setprofile(None)
            sys.setprofile(None)
        assert same(into, tensors)
        return made[0]

    assert calls(2000) < 10.5 * calls(200)


@pytest.mark.parametrize("form", ["into", "stream"])
def test_memory__is_bounded_whatever_the_model(rig, form, monkeypatch):
    monkeypatch.setattr(plan, "_IN_FLIGHT_BYTES", MIB)  # so that a small model shows the bound
    columns = np.ones((1024, 512), np.uint8)
    tensors = {f"t{n}": columns for n in range(128)}
    into = {name: np.zeros((512, 1024), np.uint8).T for name in tensors}  # Each piece is staged.
    tracemalloc.start()
    try:
        _, subscriber = rig.pair(tensors)
        if form == "into":
            subscriber.pull(1, into)
        else:
            assert sum(a.sum() for _, a in subscriber.stream(1, buffer_bytes=2 * MIB)) == 64 * MIB
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * MIB
