import pytest


@pytest.fixture(params=["udp", "auto"], ids=["udp", "shared-memory"])
def each_carrier(request, monkeypatch):
    """Runs a test over the network too. The others have only shared memory, the default."""
    monkeypatch.setenv("UCCL_PY_WIRE", request.param)
