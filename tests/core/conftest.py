import pytest

from core.harness import FAST, KNOWN, SLOW, Cluster


@pytest.fixture(params=[SLOW, FAST, KNOWN], ids=lambda speed: speed.name)
def speed(request):
    return request.param


@pytest.fixture
def cluster(speed):
    return Cluster(speed)
