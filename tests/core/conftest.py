import pytest

from core.harness import FAST, SLOW, Cluster


@pytest.fixture(params=[SLOW, FAST], ids=lambda speed: speed.name)
def speed(request):
    return request.param


@pytest.fixture
def cluster(speed):
    return Cluster(speed)
