import contextlib
import itertools
import os
import subprocess

import pytest

from soft_roce.rig import DEVICE, TOOLS, eventually, shell


@pytest.fixture
def engine():
    """Opens endpoints, by default on the ud wire, each with an engine of its own."""
    import uccl_py

    # Endpoints share an engine only if all their settings are equal.
    timeouts = itertools.count(200)
    with contextlib.ExitStack() as stack:

        def open_endpoint(device=DEVICE, wire="ud", **settings):
            settings = {"peer_timeout": next(timeouts), "connect_timeout": 200, **settings}
            return stack.enter_context(uccl_py.Endpoint(wire, hca=f"={device}", **settings))

        yield open_endpoint


@pytest.fixture(scope="session")
def guest():
    if "SOFT_ROCE_GUEST" not in os.environ:
        pytest.skip("changes the network, so it runs only under `run --guest`")


@pytest.fixture
def add_device(guest):
    names = []

    def add(name, *addresses, mtu=4200):
        shell(f"{TOOLS}/device {name} {' '.join(addresses)}", MTU=str(mtu))
        names.append(name)
        return name

    yield add
    for name in names:
        shell(f"sh -c 'rdma link delete {name}; ip link delete {name}'")


@pytest.fixture(scope="module")
def fabric(guest):
    """rxe_h0 and rxe_h1 have 32 GIDs and different leaves. rxe_h2, beside rxe_h0, has one GID."""
    shell(f"{TOOLS}/fabric up --hosts 3 --gids 32")
    removals = "".join(f"address delete 10.0.2.{n}/24 dev rxe_h2\n" for n in range(2, 33))
    subprocess.run(["ip", "-batch", "-"], input=removals, text=True, check=True)
    eventually(lambda: shell("ibv_devinfo -v -d rxe_h2").count("10.0.2.") == 1)
    yield
    shell(f"{TOOLS}/fabric down")
