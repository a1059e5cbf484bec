"""Turns what a caller passes, whether an array, a `Shard` or a DTensor, into parts of a tensor."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from uccl_py._errors import UsageError
from uccl_py._weights import arrays, boxes
from uccl_py._weights.arrays import Part
from uccl_py._weights.boxes import Box
from uccl_py._weights.layout import Entry, interned

_Runs = tuple[tuple[int, int], ...]  # starts and stops along one dimension


@dataclass(frozen=True, eq=False)
class Shard:
    """An array that is one block of a larger tensor, to publish or to pull into.

    Attributes:
        array: a NumPy, PyTorch or CuPy array, with as many dimensions as the tensor.
        shape: the whole tensor's shape.
        offset: the index in the whole tensor of the array's first element.
    """

    array: Any
    shape: Sequence[int]
    offset: Sequence[int]


class Held(NamedTuple):
    """What this process has of one tensor. There is a part for each of the entry's boxes."""

    entry: Entry
    parts: list[Part]
    sharded: bool


def hold(name: str, value: Any, writing: bool) -> Held:
    if not isinstance(name, str):
        raise TypeError(f"the name of a tensor is text, not {name!r}")
    array = value.array if isinstance(value, Shard) else value
    if is_dtensor := arrays.is_instance(value, "torch.distributed.tensor", "DTensor"):
        array = value.detach().to_local()
    local, dtype, itemsize, library = arrays.borrow(array, name, writing)
    if is_dtensor:
        shape, parts = tuple(value.shape), _parts_of_dtensor(name, value, local)
    elif isinstance(value, Shard):
        shape = tuple(map(operator.index, value.shape))
        parts = [local.moved(local.box, _box_of_shard(name, shape, value.offset, local))]
    else:
        shape, parts = boxes.shape_of(local.box), [local]
    parts = [part for part in parts if boxes.count(part.box)]
    entry = Entry(dtype, itemsize, library, shape, tuple([part.box for part in parts]))
    return Held(interned(entry), parts, array is not value)


def _box_of_shard(name: str, shape: Sequence[int], offset: Sequence[int], local: Part) -> Box:
    starts, lengths = tuple(map(operator.index, offset)), boxes.shape_of(local.box)
    if len(starts) == len(lengths) == len(shape):
        box = tuple((start, start + n) for start, n in zip(starts, lengths, strict=True))
        if all(0 <= start <= stop <= n for (start, stop), n in zip(box, shape, strict=True)):
            return box
    raise UsageError(
        f"the shard of {name!r}, with shape {lengths} at offset {starts}, does not fit in a tensor "
        f"of shape {shape}"
    )


def _parts_of_dtensor(name: str, tensor: Any, local: Part) -> list[Part]:
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    runs: list[_Runs] = [((0, length),) for length in tensor.shape]
    for placement, ranks, rank in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_shard() or hasattr(placement, "split_factor"):
            factor = int(getattr(placement, "split_factor", 1))
            runs[placement.dim] = _deal(runs[placement.dim], factor, ranks, rank)
        elif not placement.is_replicate():
            raise UsageError(
                f"{name!r} is placed as {placement}, so no rank has its values; redistribute it "
                "to Shard or Replicate"
            )
    expected = tuple(sum(boxes.shape_of(each)) for each in runs)
    if expected != boxes.shape_of(local.box):
        raise UsageError(
            f"the local tensor of {name!r} has shape {boxes.shape_of(local.box)}, but its "
            f"placements give this rank {expected}; pass a uccl_py.Shard with its true offset"
        )
    inner = [list(itertools.pairwise([0, *itertools.accumulate(boxes.shape_of(r))])) for r in runs]
    return list(map(local.moved, itertools.product(*inner), itertools.product(*runs)))


@lru_cache(maxsize=1024)
def _deal(runs: _Runs, factor: int, ranks: int, rank: int) -> _Runs:
    """A rank's share. FSDP over tensor parallelism first cuts `factor` blocks, and shares each."""
    blocks = [_chunk(runs, factor, block) for block in range(factor)]
    return tuple(run for block in blocks for run in _chunk(block, ranks, rank))


def _chunk(runs: _Runs, chunks: int, chunk: int) -> _Runs:
    """One chunk of the runs laid end to end, cut as `torch.chunk` does."""
    size = -(-sum(boxes.shape_of(runs)) // chunks)
    skip, kept = chunk * size, []
    for start, stop in runs:
        kept.append((max(start, start + skip), min(stop, start + skip + size)))
        skip -= stop - start
    return tuple((start, stop) for start, stop in kept if start < stop)


def box_of_slices(name: str, shape: Sequence[int], slices: object) -> Box:
    """The box that `tensor[slices]` selects."""
    given: list[Any] = list(slices) if isinstance(slices, tuple) else [slices]
    at = next((n for n, each in enumerate(given) if each is ...), len(given))
    given[at : at + 1] = [slice(None)] * (len(shape) - len(given) + (at < len(given)))
    if len(given) != len(shape) or not all(
        isinstance(each, slice) and each.step in (None, 1) for each in given
    ):
        raise UsageError(
            f"{slices!r} is no block of {name!r}, which has shape {tuple(shape)}; give at most "
            "one slice for each dimension, without steps, such as numpy.s_[:, 0:8]"
        )
    ranges = [range(length)[each] for length, each in zip(shape, given, strict=True)]
    return tuple((each.start, each.start + len(each)) for each in ranges)
