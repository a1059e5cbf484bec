"""Hugging Face's libraries and `torch.compile`, which are too slow for `make test`.

Run them with `make test-torch-extras`.
"""

import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import mse_loss

from frameworks import torch_job, torch_splitting
from support import ranks

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/hugging_face.py"
PATIENCE_SECONDS = 900  # A rank may compile C++ for minutes on a busy machine.

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(ranks, "TIMEOUT", PATIENCE_SECONDS)


def launched(body):
    """What `body` returns on two ranks that have a launcher's variables, and no group yet."""

    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_WORLD_SIZE="2")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        torch.set_num_threads(1)
        return body()

    with ranks.reserved_port() as port, ranks.children(main, range(2)) as children:
        return [child.result() for child in children]


def test_trainer__learns_as_on_gloo():
    def example(backend):
        sys.argv[1:] = ["--backend", backend]
        with redirect_stdout(StringIO()) as output:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        return output.getvalue()

    assert transformers.Trainer  # This imports it once, before the ranks are forked.
    losses = []
    for backend in torch_job.OURS, "gloo":
        output, _ = launched(partial(example, backend))
        found = re.search(rf"On {backend}, the loss fell from (\S+) to (\S+)", output)
        losses.append([*map(float, found.groups())])
    (before, after), gloo = losses
    assert after < before / 2
    assert [before, after] == pytest.approx(gloo, rel=1e-3)


def test_accelerate__uses_the_group_that_came_first(tmp_path):
    def body():
        dist.init_process_group(torch_job.OURS, timeout=torch_job.GROUP_TIMEOUT)
        accelerator = accelerate.Accelerator(cpu=True)
        whole, inputs, targets, _ = torch_splitting.whole_model()
        data = torch.utils.data.TensorDataset(inputs, targets)
        model, loader = accelerator.prepare(
            torch_splitting.without_gradients(whole),
            torch.utils.data.DataLoader(data, batch_size=len(data) // 2),
        )
        for mine, expected in loader:
            accelerator.backward(mse_loss(model(mine), expected))
            assert torch.equal(accelerator.gather_for_metrics(mine), inputs)
        torch_splitting.assert_same_gradients(model, whole)
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        accelerator.load_state(tmp_path)
        assert accelerate.utils.gather_object([accelerator.process_index]) == [0, 1]
        assert accelerator.state.backend == "gloo", "the manual warns of this name"
        calls = dist.group.WORLD._get_sequence_number_for_group()
        backend = dist.get_backend()
        accelerator.end_training()
        return backend, calls > 3

    assert launched(body) == [(torch_job.OURS, True)] * 2


def test_accelerate__takes_gloo_if_it_comes_first():
    def body():
        accelerate.Accelerator(cpu=True)
        dist.barrier()
        return dist.get_backend()

    assert launched(body) == ["gloo"] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_accelerate__trains_alone_unless_told_of_the_cpu():
    def body():
        dist.init_process_group(torch_job.OURS, timeout=torch_job.GROUP_TIMEOUT)
        processes = accelerate.Accelerator().num_processes
        dist.barrier()
        return processes

    assert launched(body) == [1, 1]


@pytest.mark.parametrize("what", ["calls", "data_parallel", "tensor_parallel"])
def test_compile__gives_what_eager_mode_gives(tmp_path, what):
    body = getattr(torch_splitting, f"compiled_{what}")
    cache = str(ROOT / "build/torch-extras/compiled")
    environment = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    assert all(torch_job.run(body, 2, tmp_path, **environment))
