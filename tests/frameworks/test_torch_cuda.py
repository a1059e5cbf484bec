"""What the torch.distributed backend asks of CUDA and NCCL, with stand-ins for both."""

import threading
from contextlib import contextmanager
from unittest import mock

import pytest

from support.ranks import TIMEOUT, Child

pytestmark = pytest.mark.xdist_group("torch")


@pytest.fixture
def cuda(monkeypatch):
    """Records the calls of torch.cuda, on a machine where only GPU 1 of two is in use."""
    import torch

    from uccl_py.torch import _cuda

    cuda = mock.MagicMock()
    cuda.device_count.return_value = 2
    cuda.is_current_stream_capturing.return_value = False
    names = ["device", "stream", "current_stream", "set_device", "is_initialized", "device_count"]
    for name in [*names, "is_current_stream_capturing"]:
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda gpu: gpu == 1, raising=False)
    monkeypatch.setattr(_cuda, "_stream_of", lambda device: cuda.side)
    monkeypatch.setattr(_cuda, "_driver", lambda: cuda.driver)
    cuda.gpu = torch.device("cuda", 1)
    return cuda


@contextmanager
def lone_group():
    from frameworks.torch_job import GROUP_TIMEOUT
    from uccl_py import Communicator
    from uccl_py.torch import ProcessGroup

    with Communicator(0, 1, wire="udp") as communicator:
        yield ProcessGroup(communicator, GROUP_TIMEOUT)


def in_a_child(body):
    """So that the threads of the backend do not stay in the process that forks other tests."""
    with Child(body) as child:
        child.result()


def test_copies__follow_the_caller_on_a_stream_of_their_own(cuda):
    from uccl_py.torch._staging import Results

    results = Results()
    results.copies[cuda.gpu] = [(cuda.target, mock.Mock())]
    results.record_caller_events()
    called = cuda.current_stream(cuda.gpu).record_event()
    cuda.reset_mock()
    results.finish()
    assert [call[0] for call in cuda.mock_calls if "__bool__" not in call[0]] == [
        "driver.cuThreadExchangeStreamCaptureMode",
        *["device", "device().__enter__", "stream", "stream().__enter__"],
        *["side.wait_event", "target.copy_", "side.synchronize"],
        *["stream().__exit__", "device().__exit__"],
        "driver.cuThreadExchangeStreamCaptureMode",
    ]
    cuda.side.wait_event.assert_called_once_with(called)


def test_futures__complete_with_their_tensors_gpu_current(cuda, monkeypatch):
    import torch

    def body():
        current, completed = threading.local(), []
        cuda.set_device.side_effect = lambda device: setattr(current, "device", device)
        done = threading.Event()
        ended = mock.Mock()
        ended.set_result = lambda _: (completed.append(vars(current).copy()), done.set())
        monkeypatch.setattr(torch.futures, "Future", lambda devices: ended)
        with lone_group() as group:
            work = group.allreduce([torch.ones(1)])
            work.result()[:] = [mock.Mock(is_cuda=True, device=cuda.gpu)]
            work.get_future()
            assert done.wait(TIMEOUT)
        assert completed == [{"device": cuda.gpu}]
        assert not vars(current)

    in_a_child(body)


def test_barrier__waits_for_the_gpus_in_use(cuda):
    def body():
        with lone_group() as group:
            group.barrier().wait()
        assert cuda.current_stream.mock_calls == mock.call(cuda.gpu).synchronize().call_list()

    in_a_child(body)


def test_capture__is_refused_before_any_work_on_the_gpu(cuda):
    import torch

    def body():
        cuda.is_current_stream_capturing.return_value = True
        tensor = mock.Mock(torch.Tensor, dtype=torch.float32, device=cuda.gpu, is_sparse=False)
        tensor.is_complex = lambda: False
        with lone_group() as group:
            for call in [
                lambda: group.allreduce([tensor]),
                lambda: group.alltoall([tensor], [tensor]),
                lambda: group.send([tensor], 0, 0),
                lambda: group.recv_anysource([tensor], 0),
                group.barrier,
            ]:
                with pytest.raises(ValueError, match="CUDA graph, as is being made on cuda:1"):
                    call()
            assert not tensor.mock_calls
            assert not cuda.current_stream.called
            assert group.allreduce([torch.ones(1)]).wait()

    in_a_child(body)


def test_subgroups__members_split_nccl_whenever_outsiders_do(tmp_path):
    import torch
    import torch.distributed as dist

    from frameworks import torch_job

    def body(store):
        splits = []
        dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        splitting = type("Nccl", (dist.ProcessGroupGloo,), {"perform_nocolor_split": splits.append})
        nccl = splitting(dist.HashStore(), 0, 1)
        dist.distributed_c10d._get_split_source = lambda group: nccl
        counts = []
        for ranks, local in [([0, 1, 2], False), ([0, 1], False), ([1, 2], False), ([0, 2], True)]:
            dist.new_group(ranks, torch_job.GROUP_TIMEOUT, use_local_synchronization=local)
            counts.append(len(splits))
        return counts

    assert torch_job.run(body, 3, tmp_path) == [[0, 1, 2, 2]] * 3
