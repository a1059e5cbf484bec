"""Tuning constants can be changed without a rebuild, and assertions run in these tests."""

import re
from pathlib import Path

import pytest

from core.harness import FAST, KIB, MIB, TOLD, Cluster, peer_of
from uccl_py import _sim

CORE = Path(__file__).parents[2] / "cext" / "core"


def test_defaults__each_has_a_value_a_reason_and_a_use():
    defaults = (CORE / "tuning.pyx").read_text()
    rules = "".join(p.read_text() for p in CORE.rglob("*.p[xy][dx]") if p.stem != "tuning")
    for group, values in _sim.default_tuning().items():
        assignments = re.search(rf"void {group}_defaults.*\n((?: .*\n)+)", defaults)[1]
        assert set(re.findall(r"t\.(\w+) = .*# \S+ \S+", assignments)) == set(values)
        assert [name for name in values if not re.search(rf"\.{name}\b", rules)] == []


def test_tuning__a_smaller_first_window_takes_longer():
    usual, slow = (Cluster(FAST, tuning={"window": {"start_chunks": n}}) for n in (8, 1))
    assert slow.deliver(slow.flow(), 64 * KIB) > 1.5 * usual.deliver(usual.flow(), 64 * KIB)


def test_tuning__sets_the_rate_of_acks():
    def control_packets(chunks):
        cluster = Cluster(TOLD, tuning={"ack": {"every_bytes": chunks * TOLD.packet_bytes}})
        out, into = flow = cluster.flow()
        cluster.deliver(flow, 4 * MIB)
        return peer_of(into.host, out.host)["control_sent"]

    assert control_packets(2) > 2 * control_packets(8)


def test_assertions__a_broken_invariant_fails_the_run():
    with pytest.raises(_sim.ViolationError, match=r"^invariant: the negative control"):
        Cluster(FAST).net.fail_assertion()
