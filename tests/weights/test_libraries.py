"""PyTorch's tensors and DTensors, and a stand-in for CuPy."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import uccl_py
from support.ranks import Child
from uccl_py._weights import arrays, boxes, checksums
from weights.rig import Rig, blank, model, noise, same


def test_torch__any_type_and_strides_to_and_from_numpy(rig):
    import torch

    names = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float32", "complex64"]
    tensors = {name: torch.randn(30, 50).to(getattr(torch, name)).T for name in names}
    tensors |= {"flags": torch.rand(9) > 0.5, "step": torch.tensor(7), "none": torch.ones(0, 2)}
    tensors["parameter"] = torch.nn.Parameter(torch.randn(40, 8))
    _, subscriber = rig.pair(tensors)
    with torch.inference_mode():
        into = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    for found in subscriber.pull(1), subscriber.pull(1, into), dict(subscriber.stream(1)):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    as_numpy = subscriber.pull(1, library="numpy")
    assert as_numpy["bfloat16"].dtype == ml_dtypes.bfloat16
    for name in names[:4]:
        assert (as_numpy[name].astype(np.float32) == tensors[name].float().numpy()).all()
    back = rig.pair(as_numpy)[1].pull(1, device="cpu")
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)
    into["parameter"].untyped_storage().resize_(0)  # as FSDP does
    refused = into["parameter"], torch.ones(2, device="meta"), torch.ones(2).to_sparse()
    for tensor in refused:
        with pytest.raises(uccl_py.UsageError, match="plain memory"):
            subscriber.pull(1, {"parameter": tensor})


def test_torch__the_calls_for_a_gpu_copy_the_right_regions():
    """They run here on the CPU."""
    import torch

    words, box, inner = torch.arange(48).reshape(6, 8), ((10, 16), (0, 8)), ((11, 14), (2, 5))
    part, out = arrays._TorchPart(words, box), np.empty(boxes.shape_of(inner), np.int64)
    part.read(inner, out)
    assert out.tolist() == part.copy(inner).view(inner).tolist() == words[1:4, 2:5].tolist()
    part.write(inner, -out)
    assert (words < 0).sum() == (words[1:4, 2:5] < 0).sum() == 9
    assert part.view(inner) is None
    assert part.span() == (words.data_ptr(), words.data_ptr() + 48 * 8)


def test_dtensor__from_any_placements_to_any_others():
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def main():
        placements = [
            [Shard(0), Shard(1)],
            [Shard(2), Replicate()],
            [Shard(0), Shard(0)],
            [_StridedShard(0, split_factor=3), Shard(0)],  # FSDP over tensor parallelism
            [Replicate(), _StridedShard(1, split_factor=2)],
        ]
        whole = {f"t{n}": torch.randn(12, 13, 1 + n % 2).bfloat16() for n in range(5)}

        def on_each_rank(chosen):
            for rank in range(6):
                dist.init_process_group("fake", rank=rank, world_size=6, store=FakeStore())
                mesh = dist.init_device_mesh("cpu", (2, 3))
                pairs = zip(whole.items(), chosen, strict=True)
                yield {n: distribute_tensor(t, mesh, p, src_data_rank=None) for (n, t), p in pairs}
                dist.destroy_process_group()

        with Rig() as rig:
            subscriber = rig.subscriber(*(rig.pair(each)[0] for each in on_each_rank(placements)))
            torch.testing.assert_close(subscriber.pull(1), whole, rtol=0, atol=0)
            for into in on_each_rank(placements[1:] + placements[:1]):
                expected = {name: tensor.to_local().clone() for name, tensor in into.items()}
                for tensor in into.values():
                    tensor._local_tensor = torch.zeros_like(tensor._local_tensor)
                found = {n: t.to_local() for n, t in subscriber.pull(1, into).items()}
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
                mesh = into["t0"].device_mesh
                partial = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
                with pytest.raises(uccl_py.UsageError, match="redistribute"):
                    subscriber.pull(1, {"t0": partial})

    with Child(main) as child:
        child.result()


class CupyArray:
    """Like CuPy's, it trades values with NumPy only when told to. Its memory is the host's."""

    device = nullcontext()
    device.id = 0

    def __init__(self, values):
        self._values = values
        self.data = SimpleNamespace(ptr=values.ctypes.data)

    def __getattr__(self, name):
        if name in "shape strides dtype itemsize flags __dlpack__ __dlpack_device__".split():  # noqa: SIM905
            return getattr(self._values, name)
        raise AttributeError(name)

    def __getitem__(self, index):
        return CupyArray(self._values[index])

    def __setitem__(self, index, other):
        self._values[index] = other._values

    def view(self, dtype):
        return CupyArray(self._values.view(dtype))

    def reshape(self, shape):
        return CupyArray(self._values.reshape(shape))

    def __len__(self):
        return len(self._values)

    def __mul__(self, other):
        return CupyArray(self._values * other._values)

    def sum(self):
        return self._values.sum()

    def copy(self, order):
        return CupyArray(self._values.copy(order))

    def get(self, out):
        assert (out.dtype, out.shape) == (self.dtype, self.shape)
        out[...] = self._values
        return out


@pytest.fixture
def waits(monkeypatch):
    """Installs the stand-in for CuPy, and lists the waits for its streams."""
    waits = []
    stream = SimpleNamespace(synchronize=lambda: waits.append(1))
    cupy = SimpleNamespace(
        ndarray=CupyArray,
        empty=lambda shape, dtype: CupyArray(np.empty(shape, dtype)),
        asarray=lambda values: CupyArray(values.copy()),
        cuda=SimpleNamespace(get_current_stream=lambda: stream, Stream=lambda **_: nullcontext()),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return waits


@pytest.mark.parametrize("share", [None, (0, 1)])
def test_cupy__on_a_stand_in(rig, waits, share):
    tensors = model(2) | {"small": noise((3, 5), np.float16), "turned": noise((500, 300)).T}
    publisher, into = rig.publisher(), blank(tensors)
    publisher.publish({name: CupyArray(array) for name, array in tensors.items()}, 1, share=share)
    assert waits == [1]  # The kernels that made the weights have finished.
    subscriber = rig.subscriber(publisher)
    subscriber.pull(1, {name: CupyArray(array) for name, array in into.items()})
    assert same(into, tensors)
    assert same({n: a.get(np.empty(a.shape, a.dtype)) for n, a in subscriber.stream(1)}, tensors)


@pytest.mark.usefixtures("waits")
def test_cupy__a_step_without_withdrawing_fails_the_pull(rig):
    tensors = model(2)
    _, subscriber = rig.pair({name: CupyArray(array) for name, array in tensors.items()})
    tensors["layer1"].view(np.uint8)[300, 77] ^= 1
    assert same(
        subscriber.pull(1, names=["layer0"], library="numpy"), {"layer0": tensors["layer0"]}
    )
    with pytest.raises(uccl_py.IncompleteError, match="changed 'layer1'"):
        subscriber.pull(1, library="numpy")


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
def test_torch__the_check_for_a_gpu_gives_the_published_values_or_raises(itemsize, monkeypatch):
    """It runs here on the CPU. Two changes of sign are what a plain sum would miss."""
    import torch

    monkeypatch.setattr(checksums, "_GPU_BLOCK_INTEGERS", 256)
    monkeypatch.setattr(checksums, "_multipliers", {})
    values = noise((40, 50), f"V{itemsize}").view(arrays.word_type(itemsize))
    box, inner = boxes.whole((50, 40)), ((3, 47), (5, 9))
    part = checksums.checked("w", arrays._TorchPart(torch.from_numpy(values).T, box))
    out = np.empty(boxes.shape_of(inner), values.dtype)
    part.read(inner, out)
    assert out.tobytes() == part.view(inner).numpy().tobytes() == values.T[3:47, 5:9].tobytes()
    values.view(np.uint8)[5:7, 21 * itemsize - 1] ^= 0x80
    for attempt in part.view, lambda box: part.read(box, out):
        with pytest.raises(checksums.ChangedError):
            attempt(inner)
