import pytest

from core.harness import FAST, PIPES, SLOW, TOLD, Cluster


@pytest.fixture(params=[SLOW, FAST, TOLD], ids=lambda speed: speed.name)
def speed(request):
    return request.param


@pytest.fixture(params=[{}, PIPES], ids=["datagrams", "pipes"])
def wire(request):
    """The settings of hosts on each kind of wire."""
    return request.param


@pytest.fixture
def cluster(speed):
    return Cluster(speed)
