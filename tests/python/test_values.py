"""Arrays whose bytes are not their values."""

import ctypes
import pickle

import ml_dtypes
import numpy as np
import pytest

import uccl_py

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Named(ctypes.Structure):
    _fields_ = [("zOP", ctypes.c_int)]


def freed(torch):
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


ARRAYS = [
    (np.ma.array([1.0, 2], mask=[0, 1]), "masked"),
    (np.ma.array([(1, 2)], "i4, i4", mask=[(0, 1)]), "masked"),
    (pickle.PickleBuffer(np.ma.array([1.0, 2], mask=[0, 1])), "masked"),
    (np.zeros(2, "i4, O"), "objects"),
    ((ctypes.py_object * 2)(), "objects"),
    (memoryview((ctypes.py_object * 2)()), "objects"),
    ((ctypes.c_char_p * 2)(), "pointers"),
    ((ctypes.POINTER(ctypes.c_int) * 2)(), "pointers"),
]
TENSORS = [
    (lambda torch: torch.tensor([1j]).conj().imag, "resolve_neg"),
    (lambda torch: torch.tensor([1j]).conj(), "resolve_conj"),
    (lambda torch: torch.masked.masked_tensor(torch.ones(2), torch.ones(2) > 0), "no plain memory"),
    (lambda torch: torch.ones(2).to_sparse(), "no plain memory"),
    (lambda torch: torch.ones(2, device="meta"), "no plain memory"),
    (lambda torch: torch.nested.nested_tensor([torch.ones(2)]), "no plain memory"),
    (lambda torch: torch._efficientzerotensor(4)[1:], "no plain memory"),
    (freed, "no plain memory"),
]


@pytest.fixture(scope="module")
def comm():
    with uccl_py.Communicator(0, 1, wire="udp") as communicator:
        yield communicator


def check_refused(comm, array, text):
    with comm.endpoint.listen() as listener:
        out, into = comm.endpoint.connect(listener.handle), listener.accept()
    calls = [out.isend, into.irecv, comm.endpoint.register, comm.broadcast, comm.all_gather]
    for call in [*calls, lambda out: comm.all_gather(np.zeros(2), out)]:
        with pytest.raises(uccl_py.UsageError, match=text):
            call(array)


def test_arrays__are_refused(comm):
    for array, text in ARRAYS:
        check_refused(comm, array, text)


def test_tensors__are_refused(comm):
    torch = pytest.importorskip("torch")
    for make, text in TENSORS:
        check_refused(comm, make(torch), text)


def test_tensors__keep_their_memory_during_a_receive(comm):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(1000)
    storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    receive = comm.irecv(tensor, 0)
    tensor.data = torch.zeros(1)
    assert not storage.expired()
    assert comm.send(ml_dtypes.bfloat16(1), 0) == receive.wait() == 2


def test_arrays__that_only_resemble_those_are_accepted(comm):
    for array in (np.ma.array([1.0, 2], mask=False), Named(7), np.array([1j]).data):
        assert comm.all_gather(array, bytearray(len(bytes(array)))) == bytes(array)
