"""Host arrays of other libraries."""

import weakref

import numpy as np
import pytest

from support.ranks import run_job
from uccl_py import UsageError


class Exporter:
    """An array that offers nothing but DLPack."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("kind", [Exporter, OldExporter])
@pytest.mark.parametrize("shape", [(), (0, 3), (1, 5), (3, 4, 5)])
def test_message(loop, kind, shape):
    _, _, out, into = loop
    source = np.random.default_rng(0).random(shape)
    target = np.zeros(shape)
    request = out.isend(kind(source))
    assert into.recv(kind(target)) == request.wait() == source.nbytes
    assert np.array_equal(source, target)


def test_message__holds_the_memory_until_it_is_done(loop):
    _, _, out, into = loop
    source = np.arange(10000)
    alive = weakref.ref(source)
    request = out.isend(Exporter(source))
    del source
    assert alive() is not None
    into.recv(np.zeros(10000, int))
    request.wait()
    assert alive() is None


def test_message__bad_arrays(loop):
    into = loop[3]
    for text, array in [
        ("not C-contiguous", Exporter(np.ones((3, 4)).T)),
        ("not C-contiguous", Exporter(np.ones(8)[::2])),
        ("read-only", Exporter(np.frombuffer(bytes(8)))),
        ("cannot be shared through DLPack", Exporter(np.ones(2, "datetime64[s]"))),
        ("DLPack's type 10; copy it to the host", Exporter(np.ones(2), device=10)),
    ]:
        with pytest.raises(UsageError, match=text):
            into.irecv(array)


def test_all_reduce__tensors():
    torch = pytest.importorskip("torch")

    def body(comm):
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.uint8):
            values = torch.arange(60).to(dtype)[10:]
            tensor, out = values * (comm.rank + 1), torch.empty_like(values)
            assert comm.all_reduce(tensor, "max", out).equal(values * 2)
            assert comm.all_reduce(tensor) is tensor
            assert tensor.equal(values * 3)
        with pytest.raises(UsageError, match="dtype complex64, which cannot be reduced"):
            comm.all_reduce(torch.ones(2, dtype=torch.complex64))
        # One rank's tensor meets the other's array.
        weights = np.ones(3, np.float32) if comm.rank else torch.ones(3, requires_grad=True)
        return comm.all_reduce(weights).tolist()

    assert run_job(body, 2) == [[2, 2, 2]] * 2
