"""A killed rank is noticed on the RDMA wires, even where the NICs have no address of the host's."""

import os
import signal

import numpy as np

import uccl_py
from nccl.contract import network
from support.ranks import job_outcomes
from wire.nics import on


@on("mlx5", "irdma", "infiniband")
def test_killed_rank__is_noticed_without_the_peer_timeout(rig):
    def body(comm):
        assert comm.endpoint.wire == rig.setup.transport
        comm.all_reduce(np.ones(50_000))
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while True:
            comm.all_reduce(np.ones(50_000))

    network.command("ip", "link", "set", "lo", "up")
    errors = job_outcomes(body, 3, peer_timeout=0, settings=lambda r: {"hca": f"=fake{r % 2}"})
    for error in errors[::2]:
        assert isinstance(error, uccl_py.PeerError), error
        assert (error.rank, "was killed" in str(error)) == (1, True), error
