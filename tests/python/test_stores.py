"""`Communicator.from_store`, and that it honours every argument."""

import time

import numpy as np
import pytest

import uccl_py
from support.ranks import TIMEOUT, children
from support.stores import FolderStore, TorchLikeStore
from uccl_py import Communicator, RendezvousError, UsageError


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", [FolderStore, TorchLikeStore])
def test_timeout__ends_a_wait_that_the_store_would_go_on_with(kind, rank, tmp_path):
    with pytest.raises(RendezvousError, match=rf"rank {1 - rank} did not join .* within 0.1 s"):
        Communicator.from_store(kind(tmp_path, limit=5), rank, 2, timeout=0.1)


def test_timeout__names_every_missing_rank(tmp_path):
    with pytest.raises(RendezvousError, match="ranks 1-3 did not join"):
        Communicator.from_store(TorchLikeStore(tmp_path), 0, 4, timeout=0)


@pytest.mark.parametrize("timeout", [TIMEOUT, None])
def test_timeout__outlasts_the_stores_own_limit(timeout, tmp_path):
    def main(rank):
        time.sleep(0.3 * rank)
        with Communicator.from_store(FolderStore(tmp_path, 0.1), rank, 2, timeout=timeout) as comm:
            return comm.all_reduce(np.ones(1)).item()

    with children(main, range(2)) as ranks:
        assert [rank.result() for rank in ranks] == [2, 2]


@pytest.mark.parametrize("options", [{}, {"timeout": TIMEOUT}], ids=["its-limit", "broken"])
def test_store__its_error_is_passed_on(options, tmp_path):
    with pytest.raises(RendezvousError, match="from rank 1 through the store: the store's own"):
        Communicator.from_store(FolderStore(tmp_path, limit=-1), 0, 2, **options)


def test_prefix__none_needs_check(tmp_path):
    with pytest.raises(UsageError, match="`prefix` must be given"):
        Communicator.from_store(FolderStore(tmp_path), 0, 1, prefix=None)


def test_address__must_be_a_host(tmp_path):
    with pytest.raises(RendezvousError, match=r"no route to the store's host 'a\.\.b'"):
        Communicator.from_store(FolderStore(tmp_path), 0, 1, address="a..b")


def test_endpoint__arguments_must_agree_with_it(tmp_path):
    def share(**options):
        Communicator.from_store(FolderStore(tmp_path), 0, 1, endpoint=endpoint, **options).close()

    with uccl_py.Endpoint("udp", peer_timeout=7) as endpoint:
        share(wire="udp", device="lo", peer_timeout="7 s", addr_range="127.0.0.0/8", stagger=False)
        for name, value in {"wire": "ud", "peer_timeout": 8, "addr_range": "10.0.0.0/8"}.items():
            with pytest.raises(UsageError, match=f"opened with another {name}"):
                share(**{name: value})
        with pytest.raises(uccl_py.DeviceError, match="no device 'nosuch'"):
            share(device="nosuch")
