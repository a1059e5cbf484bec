"""What would be registered for each allocator's memory. It needs a GPU, but no NIC."""

import os
import subprocess
import sys

import pytest

from uccl_py import _native

MIB = 1 << 20


def check(empty, address_of, free_cache, size):
    """Returns what was found, over several lives of an array."""
    lives = []
    for _ in range(3):
        array = empty(size)
        found = _native.gpu_allocation(array)
        print(found)
        assert 0 <= address_of(array) - found["address"] <= found["length"] - size
        assert _native.gpu_allocation(array) == found
        lives.append(found)
        del array
        free_cache()
    return lives


def check_identities(lives):
    """Memory that was freed must never be taken for what came after it. Zero is not kept."""
    identities = [found["identity"] for found in lives if found["identity"]]
    assert len(set(identities)) == len(identities)


def check_torch(expandable):
    import torch

    def empty(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    for size in (700, 50 * MIB):
        lives = check(empty, torch.Tensor.data_ptr, torch.cuda.empty_cache, size)
        check_identities(lives)
        assert (lives[0]["mappings"] > 1) == (expandable and size > MIB)


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_allocations__of_torch(allocator):
    script = f"from gpu.test_allocations import *; check_torch({'expandable' in allocator})"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_allocations__of_cupy(cupy):
    pool = cupy.get_default_memory_pool()
    neighbour, exported = cupy.empty(100, "u1"), set()
    for size in (50 * MIB, 700):
        lives = check(
            lambda n: cupy.empty(n, "u1"), lambda x: x.data.ptr, pool.free_all_blocks, size
        )
        check_identities(lives)
        assert all(found["identity"] and found["mappings"] == 1 for found in lives)
        exported |= {found["export_error"] is None for found in lives}
    # Where the driver has DMA-BUFs, an allocation that is not whole pages has one too.
    assert len(exported) == 1
    assert _native.gpu_allocation(neighbour)["identity"] != lives[-1]["identity"]


def test_allocations__managed_memory_is_not_registered(cupy):
    array = cupy.ndarray(MIB, "u1", cupy.cuda.malloc_managed(MIB))
    assert _native.gpu_allocation(array) is None
