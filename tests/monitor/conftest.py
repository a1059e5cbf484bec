import pytest


@pytest.fixture
def live(tmp_path, monkeypatch):
    """The folder of this test's live reports."""
    monkeypatch.setenv("UCCL_PY_WATCH_DIR", str(tmp_path / "live"))
    monkeypatch.setenv("UCCL_PY_WIRE", "udp")
    return tmp_path / "live"
