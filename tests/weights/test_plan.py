"""The rules that need no network: tiles, stripes and chains."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uccl_py._weights import boxes, layout, plan
from uccl_py._weights.chains import Chains
from uccl_py._weights.layout import Entry

MIB = 1 << 20


@settings(deadline=None, database=None)
@given(st.lists(st.integers(1, 9), max_size=4), st.integers(1, 200), st.data())
def test_tiles__cover_once_and_keep_their_numbers(shape, limit, data):
    box = tuple((3, 3 + length) for length in shape)
    covered, tiles = np.zeros(shape, int), list(boxes.tiles(box, limit))
    for _, tile in tiles:
        covered[boxes.index(tile, box)] += 1
        assert boxes.count(tile) <= limit
        assert covered[boxes.index(tile, box)].flags.c_contiguous
    assert (covered == 1).all()
    assert [number for number, _ in tiles] == list(range(len(tiles)))
    ends = [sorted(data.draw(st.sets(st.integers(*side), min_size=2, max_size=2))) for side in box]
    inner = tuple(map(tuple, ends))
    touched = [each for each in tiles if boxes.overlap(each[1], inner) is not None]
    assert list(boxes.tiles(box, limit, inner)) == touched


def holding(start, stop, count=64, length=MIB):
    return {
        f"t{n}": Entry("uint8", 1, "numpy", (length,), (((start, stop),),)) for n in range(count)
    }


def sizes(stripes):
    return [sum(piece.size for piece in stripe.pieces) for stripe in stripes.values()]


@pytest.mark.parametrize("length", [1000, MIB, 100 * MIB])
def test_plan__what_all_hold_is_shared_out_evenly(length):
    whole = holding(0, length, length=length)
    assert sizes(plan.plan([whole] * 4, whole)) == [16 * length] * 4


def test_plan__small_tensors_are_packed():
    small = holding(0, 100, 10_000, 100)
    assert len(plan.plan([small], small)[0].pieces) < 30


def test_plan__a_publisher_feeds_as_many_as_its_nic_can():
    shards = [holding(n * MIB // 16, (n + 1) * MIB // 16) for n in range(16)]
    assert {stripe.width for stripe in plan.plan(shards, holding(0, MIB)).values()} == {16}
    # Workers with other quarters will ask the same publishers.
    quarter = dict(list(holding(0, MIB).items())[:16])
    assert {stripe.width for stripe in plan.plan(shards, quarter).values()} == {4}


def test_plan__a_stream_keeps_only_one_stage_of_a_pipeline_busy():
    whole = holding(0, MIB)
    stages = [dict(list(whole.items())[first : first + 16]) for first in range(0, 64, 16)]
    halves = [holding(0, MIB // 2), holding(MIB // 2, MIB)]
    for layouts, in_order, width in (stages, False, 4), (stages, True, 1), (halves, True, 2):
        assert {each.width for each in plan.plan(layouts, whole, "", in_order).values()} == {width}


def test_chains__grow_evenly_and_each_worker_feeds_one():
    chains = Chains(2)
    assert [chains.join(worker) for worker in range(6)] == [None, None, 0, 1, 2, 3]


def test_chains__an_orphan_keeps_its_place_ahead_of_newcomers():
    chains = Chains(1)
    assert [chains.join(worker) for worker in range(4)] == [None, 0, 1, 2]
    chains.leave(1)
    assert chains.join(4) == 3
    assert chains.reroute(2, failed=1) == 0
    assert chains.reroute(2, failed=0) is None
    assert chains.join(5) == 4  # and not 0, which has failed somebody


@pytest.mark.parametrize(
    "entry",
    [
        '["uint8",1,"os",[4],[]]',
        '["uint8",0,"numpy",[4],[]]',
        '["uint8",1,"numpy",[-4],[]]',
        '["uint8",1,"numpy",[4],[[[0,5]]]]',
        '["uint8",1,"numpy",[4],[[[2,2]]]]',
        '["uint8",1,"numpy",[4],[[[0,1.5]]]]',
        '["uint8",1,"numpy",[4],[[]]]',
        "[7]",
    ],
)
def test_layout__nonsense_is_refused(entry):
    assert layout.decode(b'[["w","uint8",1,"numpy",[4],[[[0,4]]]]]')["w"].boxes == (((0, 4),),)
    with pytest.raises((ValueError, TypeError)):
        layout.decode(f'[["w",{entry[1:]}]'.encode())
