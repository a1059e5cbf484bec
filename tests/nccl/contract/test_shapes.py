"""The proxy emulator's traffic has the shape of NCCL's."""

from collections import Counter

import pytest

from uccl_bench.nccl.proxy_emulator import traffic
from uccl_bench.nccl.proxy_emulator.traffic import KIB, Message, Protocol

MIB = 1024 * KIB


@pytest.mark.parametrize(
    ("build", "protocol", "posted"),
    [
        (traffic.ring, Protocol.SIMPLE, MIB),
        (traffic.ring, Protocol.LL, 64 * KIB),
        (traffic.ring, Protocol.LL128, 614_400),
        (traffic.tree, Protocol.SIMPLE, 512 * KIB),
        (traffic.tree, Protocol.LL, 64 * KIB),
        (traffic.tree, Protocol.LL128, 614_400),
    ],
)
def test_large_collective__fills_the_slots_it_posts(build, protocol, posted):
    for transfer in build(1, 4, 64 * MIB, protocol):
        assert transfer.slot_bytes == max(transfer.sizes) == posted


def test_ring__small_simple_chunk_has_an_empty_second_slice():
    for transfer in traffic.ring(0, 2, 64 * KIB, channels=1):
        assert transfer.sizes == [32 * KIB, 0] * 2


def test_ring__moves_what_bus_bandwidth_assumes():
    sent = sum(sum(t.sizes) for t in traffic.ring(2, 8, 16 * MIB) if t.sending)
    assert sent == 16 * MIB * 2 * 7 // 8


@pytest.mark.parametrize(
    ("ranks", "first", "second"),
    [
        (4, {0: [2], 2: [1, 3]}, {3: [1], 1: [2, 0]}),
        (5, {0: [4], 4: [2], 2: [1, 3]}, {1: [0], 0: [3], 3: [2, 4]}),
        (8, {0: [4], 4: [2, 6], 2: [1, 3], 6: [5, 7]}, {7: [3], 3: [5, 1], 5: [6, 4], 1: [2, 0]}),
    ],
)
def test_tree__is_nccls_double_binary_tree(ranks, first, second):
    for is_second, expected in enumerate((first, second)):
        parents = {child: parent for parent, children in expected.items() for child in children}
        assert traffic.tree_parents(ranks, is_second) == parents


@pytest.mark.parametrize(
    ("size", "chunk"),
    [
        (0, 0),
        (128 * KIB - 1, 32 * KIB),
        (128 * KIB, 64 * KIB),
        (MIB - 1, 64 * KIB),
        (MIB, 128 * KIB),
    ],
)
def test_point_to_point__chunk_follows_the_size(size, chunk):
    (transfer,) = traffic.point_to_point(0, 2, [Message(True, 1, size)])
    assert (max(transfer.sizes), sum(transfer.sizes)) == (chunk, size)


@pytest.mark.parametrize("build", [traffic.ring, traffic.tree, traffic.all_to_all])
@pytest.mark.parametrize("ranks", [2, 3, 11, 20])
@pytest.mark.parametrize("size", [1, 100_003, 9 * MIB + 4])
def test_every_send__has_its_receive(build, ranks, size):
    ends = {True: {}, False: {}}
    for rank in range(ranks):
        transfers = build(rank, ranks, size, channels=3)
        for t in transfers:
            pair = (rank, t.peer) if t.sending else (t.peer, rank)
            assert ends[t.sending].setdefault((pair, t.channel), t.sizes) is t.sizes
        assert max(Counter((t.sending, t.channel) for t in transfers).values()) <= 8
    assert ends[True] == ends[False]
