"""A Publisher and a Subscriber on a real GPU."""

import numpy as np
import pytest

import uccl_py

pytest.importorskip("xxhash", reason="needs xxhash")


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_pull__is_exact_until_the_trainer_steps(request, library):
    module = request.getfixturevalue(library)
    options = {"device": "cuda"} if library == "torch" else {}
    values = {"large": np.random.default_rng(1).random((2000, 1500)), "small": np.arange(7.0)}
    tensors = {name: module.asarray(array, **options) for name, array in values.items()}
    into = {name: module.zeros_like(tensor) for name, tensor in tensors.items()}
    with uccl_py.Publisher() as publisher, uccl_py.Subscriber([publisher.handle]) as subscriber:
        publisher.publish(tensors, 1)
        subscriber.pull(1, into)
        assert all((into[name] == tensor).all() for name, tensor in tensors.items())
        tensors["large"][1000, 7:9] *= -1
        assert float(tensors["large"][1000, 7]) < 0
        with pytest.raises(uccl_py.IncompleteError, match="changed 'large'"):
            subscriber.pull(1, into)
