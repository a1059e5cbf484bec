"""`uccl-bench sim --tune`."""

import re
from contextlib import suppress

import pytest

from bench.command import bench, bench_json
from sim.simulated import scenario
from uccl_bench.errors import UsageError
from uccl_bench.sim import tuning
from uccl_bench.sim._cluster import default_tuning
from uccl_bench.sim.run import simulate


def test_a_constant_changes_the_result_and_is_recorded(tmp_path):
    options = ("sim", "lab/permutation", "--size", "1M", "--seeds", 1)
    usual, _ = bench_json(tmp_path, *options)
    same, _ = bench_json(tmp_path, *options, "--tune", "window.max_chunks=1024")
    small = ("--tune", "window.start_chunks=1", "--tune", "window.max_chunks=1")
    tuned, _ = bench_json(tmp_path, *options, *small)
    assert same["runs"] == usual["runs"]
    assert tuned["runs"][0]["seconds"] > 1.1 * usual["runs"][0]["seconds"]
    recorded = {"window.start_chunks": "1", "window.max_chunks": "1"}
    assert tuned["settings"] == usual["settings"] | recorded


def test_tuning_needs_an_engine():
    done = bench("sim", "incast", "-t", "nccl-1qp", "--tune", "window.start_chunks=4", status=2)
    assert "--tune changes nothing" in done.stderr


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("window.start_chunk=4", "did you mean window.start_chunks"),
        ("zzz=4", "there is no constant 'zzz'"),
        ("window.start_chunks", "expected a number, as in window.start_chunks=8"),
        ("window.start_chunks=4.5", "a whole number"),
        ("window.max_chunks=2048", "from 1 to 1024"),
        ("ack.per_window=0", "from 1 to 3000"),
        ("ack.every_bytes=4294967296", "from 33 to"),
        ("window.cut_gain=-1", "from 0.0005 to 1"),
        ("window.cut_gain=nan", "from 0.0005 to 1"),
        ("delay.first_timeout_ns=inf", "the default is 1e+07"),
        ("spray.quarantine_max_doublings=64", "from 1 to 20"),
        ("liveness.probes_per_doubling=1", "lower liveness.backoff_max_probes to 20"),
    ],
)
def test_a_bad_assignment_is_explained(assignment, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        tuning.parse([assignment])


def extremes(name, default):
    """The least and the greatest value that `parse` takes, among many sizes."""
    sizes = [default * factor for factor in (1e-3, 1, 1e3)] + [-1000, 1 / 64, 1, 20, 64, 512, 1024]
    accepted = []
    for value in [*sizes, int(sizes[0]) + 1]:
        with suppress(UsageError):
            accepted.append(tuning.parse([f"{name}={value}"])[name])
    assert default in accepted
    return min(accepted), max(accepted)


@pytest.mark.parametrize("wire", ["udp", "ud", "direct"])
def test_a_lossy_incast_finishes_at_each_constants_limits(wire):
    loss = [{"kind": "loss", "share": "1%"}] * (wire != "direct")
    incast = scenario({"pattern": "incast", "size": "512K"}, loss, hosts=4, wire=wire)
    for group, defaults in default_tuning().items():
        for field, default in defaults.items():
            name = f"{group}.{field}"
            for value in extremes(name, default):
                run = simulate(incast, "uccl-py", 1, tuning={name: value})
                assert (run.error, run.wrong) == (None, 0), f"{name}={value}"
