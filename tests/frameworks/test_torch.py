"""The torch.distributed backend. Each test imports PyTorch itself, so that collecting is quick."""

import pickle
import re
import subprocess
import sys
from functools import partial
from importlib import import_module
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from support.ranks import TIMEOUT, Child, reserved_port

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.xdist_group("torch")


@pytest.fixture(autouse=True)
def imported():
    """PyTorch imports these on first use, which once is quicker than in each rank."""
    import_module("torch._dynamo")
    import_module("torch.distributed.tensor")


def test_calls__each_gives_what_gloo_gives(tmp_path):
    from frameworks import torch_calls, torch_job

    assert min(torch_job.run(torch_calls.match_gloo, 3, tmp_path)) > 200


def test_calls__subgroups_nested_futures_and_bad_arguments(tmp_path):
    from frameworks import torch_calls, torch_job

    assert all(torch_job.run(torch_calls.beyond_gloo, 3, tmp_path))


@pytest.mark.parametrize(
    "check", ["unawaited", "lazy_tensors", "reductions", "many_at_once", "refusals"]
)
def test_results(tmp_path, check):
    from frameworks import torch_job, torch_results

    assert all(torch_job.run(getattr(torch_results, check), 3, tmp_path))


def test_training__ddp_and_fsdp_match_gloo(tmp_path):
    from frameworks import torch_job, torch_training

    for found, alone in torch_job.run(torch_training.losses, 3, tmp_path):
        assert [*found] == ["ddp", "ddp_sparse", "ddp_compressed", "fsdp", "fsdp2", "fsdp2_doubled"]
        for ours, gloo in found.values():
            assert ours == pytest.approx(gloo, rel=1e-5)
            assert ours[-1] < 0.9 * ours[0]
            assert ours != pytest.approx(alone, rel=1e-3)


@pytest.mark.parametrize("way", ["tensor_parallel", "pipelined"])
def test_training__a_split_model_matches_a_whole_one(tmp_path, way):
    from frameworks import torch_job, torch_splitting

    assert all(torch_job.run(getattr(torch_splitting, way), 2, tmp_path))


def test_compile__stays_out_of_the_backend(tmp_path):
    from frameworks import torch_job, torch_splitting

    assert all(
        torch_job.run(partial(torch_splitting.compiled_calls, compiler="eager"), 2, tmp_path)
    )


def test_training__sharded_checkpoints_load_and_save(tmp_path):
    from frameworks import torch_job, torch_training

    assert all(torch_job.run(partial(torch_training.checkpoints, tmp_path / "saved"), 3, tmp_path))


@pytest.mark.parametrize(
    "check",
    [
        "profiled",
        "outlasting_the_profiler",
        "profiled_from_a_schedule",
        "numbered",
        "timeout_set_later",
        "monitored",
    ],
)
def test_tools(tmp_path, check):
    from frameworks import torch_job, torch_tools

    assert all(torch_job.run(getattr(torch_tools, check), 3, tmp_path))


def test_flight_record__keeps_the_latest_collectives(tmp_path):
    from frameworks import torch_job, torch_tools

    assert all(torch_job.run(torch_tools.recorded, 3, tmp_path, TORCH_FR_BUFFER_SIZE="4"))


def test_flight_record__that_cannot_be_written_hides_no_error(tmp_path):
    from frameworks import torch_job, torch_tools

    assert all(torch_job.run(torch_tools.failing_without_a_place_to_dump, 3, tmp_path))


def test_flight_record__shows_torchfrtrace_the_rank_that_skipped_a_call(tmp_path):
    from torch.distributed.flight_recorder import fr_trace

    from frameworks import torch_job, torch_tools

    body, dumps, output = torch_tools.skipping_a_collective, tmp_path / "dumps", tmp_path / "out"
    [count] = set(torch_job.run(body, 3, tmp_path, TORCH_FR_DUMP_TEMP_FILE=f"{dumps}/rank_"))
    with Child(fr_trace.main, [str(dumps), "-o", str(output)]) as analysis:
        analysis.result()  # It turns the garbage collector off, so it gets a process.
    *matched, last = pickle.loads(output.read_bytes())[1].collectives
    assert [(each.pass_check, each.missing_ranks) for each in matched] == [(True, None)] * count
    assert (last.collective_seq_id, last.input_sizes, last.missing_ranks) == (count + 1, [[9]], {2})


def test_failures__timeouts_and_mismatches_raise(tmp_path):
    from frameworks import torch_failures, torch_job

    assert all(torch_job.run(torch_failures.late_and_disagreeing, 3, tmp_path))


def test_failures__ranks_that_differ_in_type_raise(tmp_path):
    from frameworks import torch_failures, torch_job

    assert all(torch_job.run(torch_failures.differing_in_type, 3, tmp_path))


def test_failures__ctrl_c_strands_no_receive_from_any_rank(tmp_path):
    from frameworks import torch_failures, torch_job

    assert all(torch_job.run(torch_failures.interrupted_in_a_message, 3, tmp_path))


def test_leaving__does_not_fail_a_send_that_was_received(tmp_path):
    from frameworks import torch_failures, torch_job

    assert all(torch_job.run(torch_failures.leaving_once_received, 3, tmp_path))


def test_leaving__does_not_fail_a_receive_from_any_rank(tmp_path):
    from frameworks import torch_failures, torch_job

    assert all(torch_job.run(torch_failures.leaving_with_a_send_unfinished, 3, tmp_path))


def test_leaving__nor_does_the_exit_of_a_rank_never_heard_from(tmp_path):
    from frameworks import torch_failures, torch_job

    with torch_job.job(torch_failures.leaving_without_a_flow, 6, tmp_path) as ranks:
        assert [rank.outcome() for rank in ranks] == [True, True, True, None, True, True]


def test_leaving__lets_collectives_in_progress_finish(tmp_path):
    from frameworks import torch_failures, torch_job

    assert all(torch_job.run(torch_failures.leaving_without_waiting, 3, tmp_path))


def test_failures__a_killed_rank_raises_and_the_rest_regroup(tmp_path):
    from frameworks import torch_failures, torch_job

    body = torch_failures.killed_in_training
    with torch_job.job(body, 3, tmp_path, UCCL_PY_PEER_TIMEOUT="0") as ranks:
        assert max(rank.result() for rank in ranks[:2]) < TIMEOUT / 3
        assert ranks[2].outcome() is None


def test_failures__a_killed_rank_fails_only_the_groups_that_need_it(tmp_path):
    from frameworks import torch_failures, torch_job

    body = torch_failures.killed_among_groups
    with torch_job.job(body, 3, tmp_path, UCCL_PY_PEER_TIMEOUT="0") as ranks:
        assert [rank.outcome() for rank in ranks] == [True, True, None]


def test_entry_point__registers_the_backend():
    import torch.distributed as dist

    section = '[project.entry-points."torch.distributed.backends"]\n'
    line = (ROOT / "pyproject.toml").read_text().partition(section)[2].splitlines()[0]
    name, target = line.replace('"', "").split(" = ")
    register = EntryPoint(name, target, "").load()
    del dist.Backend._plugins[name.upper()]
    register()
    assert name.upper() in dist.Backend._plugins


def test_example__trains_under_torchrun():
    with reserved_port() as port:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        done = subprocess.run(
            [*command, ROOT / "examples/torch_ddp.py"], capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 10
