"""A brief, seeded run of each fuzzer. `make fuzz` runs them for long."""

import shutil

import pytest

from fuzz import fuzzers

# The number of runs, and functions that they must reach: a target that gets nowhere finds nothing.
BRIEF = {
    "packets": (
        1000,
        [
            *("recv_queue_on_chunk", "recv_queue_on_oversize", "peer_replace", "pipes_on_frame"),
            *("recovery_move", "failover_hand_over", "failover_on_hello"),
        ],
    ),
    "handles": (1000, ["flow_on_open", "flow_read_close", "peer_fail"]),
    "settings": (2000, ["as_address_range", "as_time_ns", "filter_selects"]),
    "policies": (20_000, ["policy_parse"]),
}


def test_fuzzers__find_nothing(tmp_path):
    if not (fuzzers.RELEASE / "compile_commands.json").exists() or not shutil.which("clang"):
        pytest.skip("needs clang, and the sources that `make build` generates")
    assert set(BRIEF) == set(fuzzers.TARGETS)
    for name, (runs, functions) in BRIEF.items():
        outcome = fuzzers.run(name, tmp_path / name, "-seed=1", f"-runs={runs}")
        assert outcome.status == 0, outcome.log.partition("COVERAGE:")[0]
        assert outcome.executions >= runs
        edges = outcome.edges()
        assert [function for function in functions if not edges[function][0]] == []
