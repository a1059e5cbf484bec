"""Any sharding, slices and types, with trainers that step while workers pull.

UCCL_TEST_EXAMPLES sets how many cases are drawn.
"""

import os
import threading
import time

import ml_dtypes
import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import uccl_py
from support.ranks import TIMEOUT
from uccl_py._weights import checksums, plan
from weights.rig import Rig, noise, same

TYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16]
TYPES += [np.float32, np.int64, np.bool_, np.complex128]
LAST_VERSION = 4


def spans(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2).map(lambda e: slice(*sorted(e)))


@st.composite
def blocks(draw, shape, trainers):
    """For each trainer a block, or None. Together they cover the tensor, and some may overlap."""
    found = [tuple(slice(0, length) for length in shape)]
    empty_handed = draw(st.integers(0, trainers - 1)) if draw(st.booleans()) else 0
    while len(found) + empty_handed < trainers:
        block, how = found.pop(), draw(st.sampled_from(["cut", "cut", "copy", "overlap"]))
        if how == "copy" or not shape:
            found[:0] = block, block
            continue
        axis = draw(st.integers(0, len(shape) - 1))
        side = block[axis]
        at = draw(st.integers(side.start, side.stop))
        halves = slice(side.start, side.stop if how == "overlap" else at), slice(at, side.stop)
        found += draw(st.permutations([(*block[:axis], h, *block[axis + 1 :]) for h in halves]))
    return draw(st.permutations(found + [None] * empty_handed))


@st.composite
def cases(draw):
    trainers, tensors = draw(st.integers(1, 4)), {}
    for number in range(draw(st.integers(1, 5))):
        shape = tuple(draw(st.lists(st.sampled_from([0, 1, 2, 7, 7, 16, 16, 23]), max_size=3)))
        dtype = draw(st.sampled_from(TYPES))
        tensors[f"t{number}"] = shape, dtype, draw(blocks(shape, trainers))
    wishes = []
    for _ in range(draw(st.integers(1, 2))):
        names = draw(st.sets(st.sampled_from(sorted(tensors)), min_size=1))
        whole = draw(st.booleans())
        sides = {
            n: [st.just(slice(0, k)) if whole else spans(k) for k in tensors[n][0]] for n in names
        }
        wishes.append({name: draw(st.tuples(*sides[name])) for name in sorted(names)})
    forms = st.sampled_from(["into", "transposed", "new", "stream"])
    workers = draw(st.lists(st.tuples(st.sampled_from(wishes), forms), min_size=2, max_size=4))
    return trainers, tensors, workers


def values(tensors, name, version):
    shape, dtype, _ = tensors[name]
    return noise(shape, dtype, [int(name[1:]), version])


def as_shard(array, shape, block):
    return uccl_py.Shard(array, shape, [side.start for side in block])


def train(publisher, rank, tensors, withdraws, pause, barrier):
    own = {name: each[2][rank] for name, each in tensors.items() if each[2][rank] is not None}
    local = {name: values(tensors, name, 0)[(*own[name], ...)].copy(order="F") for name in own}
    for version in range(1, LAST_VERSION + 1):
        barrier.wait(TIMEOUT)
        time.sleep(pause)
        if withdraws:
            publisher.withdraw()
        for name, block in own.items():
            local[name][...] = values(tensors, name, version)[(*block, ...)]
        publisher.publish({n: as_shard(local[n], tensors[n][0], own[n]) for n in own}, version)


def work(subscriber, tensors, wish, form):
    def expected(version):
        return {name: values(tensors, name, version)[(*wish[name], ...)] for name in wish}

    order = "F" if form == "transposed" else "C"
    into = {name: array.copy(order=order) for name, array in expected(0).items()}
    shards = {name: as_shard(into[name], tensors[name][0], wish[name]) for name in wish}
    while subscriber.version != LAST_VERSION:
        try:
            if form in ("into", "transposed"):
                subscriber.pull(into=shards, timeout=TIMEOUT)
            else:
                call = subscriber.pull if form == "new" else subscriber.stream
                into = dict(sorted(dict(call(names=wish, slices=wish, timeout=TIMEOUT)).items()))
        except uccl_py.IncompleteError as error:
            assert isinstance(error.__cause__, uccl_py.VersionError), error  # noqa: PT017
        else:
            assert same(into, expected(subscriber.version))


@settings(
    max_examples=int(os.environ.get("UCCL_TEST_EXAMPLES", "12")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(cases(), st.sampled_from(["checks", "withdraws", "both"]), st.sampled_from([0, 0.01, 0.03]))
def test_race__a_pull_gives_one_version_or_raises(monkeypatch, case, guard, pause):
    # Small tensors then take many pieces, blocks and shares.
    monkeypatch.setattr(plan, "PIECE_MAX_BYTES", 1024)
    monkeypatch.setattr(plan, "_SHARE_MIN_BYTES", 256)
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 400)
    trainers, tensors, workers = case
    with Rig() as rig:
        publishers = [rig.publisher(check=guard != "withdraws") for _ in range(trainers)]
        jobs = [rig.pool.submit(work, rig.subscriber(*publishers), tensors, *w) for w in workers]
        barrier = threading.Barrier(trainers)
        for rank, each in enumerate(publishers):
            jobs.append(
                rig.pool.submit(train, each, rank, tensors, guard != "checks", pause, barrier)
            )
        for job in jobs:
            job.result(TIMEOUT)
