import pytest

from support.ranks import has_ipv6, run_job
from uccl_py import _native, _placement
from uccl_py._placement import Place, Sighting, assign_places
from uccl_py._venue import listening_address

needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="loopback has no IPv6 address")


def test_places__one_host_uses_loopback_however_it_met():
    ranks = [Sighting("a", None), Sighting("a", None, "192.0.2.1", "192.0.2.1")]
    assert assign_places(ranks) == [(0, "127.0.0.1"), (1, "127.0.0.1")]


def test_places__name_that_is_loopback_on_rank_0s_host():
    ranks = [
        Sighting("a", None),
        Sighting("a", None, "127.0.0.1", "127.0.1.1"),
        Sighting("b", None, "192.0.2.2", "192.0.2.1"),
        Sighting("b", 5, "192.0.2.2", "192.0.2.1"),
    ]
    expected = [(0, "192.0.2.1"), (1, "192.0.2.1"), (0, "192.0.2.2"), (5, "192.0.2.2")]
    assert assign_places(ranks) == expected


def test_listening_address__is_every_interface_only_for_a_host_name():
    names = ["node1", "localhost", "192.0.2.1", "::1"]
    assert [listening_address(name) for name in names] == ["", "127.0.0.1", "192.0.2.1", "::1"]


@pytest.mark.parametrize(
    ("address", "family", "expected"),
    [
        ("127.0.0.1", None, "127.0.0.1"),
        pytest.param("::1", None, "::1", marks=needs_ipv6),
        pytest.param("127.0.0.1", "AF_INET6", "::1", marks=needs_ipv6),
    ],
)
def test_udp__with_no_interface_set_uses_loopback(address, family, expected, monkeypatch):
    # Checked without an engine first, so that a wrong choice never binds another interface.
    monkeypatch.delenv("UCCL_PY_IFNAME")
    with monkeypatch.context() as patch:
        patch.setattr(_placement, "Endpoint", lambda wire, device, **settings: settings)
        chosen = _placement.open_endpoint(
            Place(1, address), None, {"wire": "udp", "socket_family": family}
        )
    overrides = _placement.to_overrides({"wire": "udp", **chosen})
    assert _native.devices(overrides)[0]["address"] == expected

    options = {"address": address, "wire": "udp", "socket_family": family}
    assert run_job(lambda comm: comm.stats()["address"], 2, **options) == [expected] * 2


def test_rdma__nics_go_round_by_local_rank(monkeypatch):
    monkeypatch.setattr(_native, "devices", lambda overrides: [{"wire": "ud"}] * 3)
    monkeypatch.setattr(_placement, "Endpoint", lambda wire, device, **settings: device)
    chosen = [_placement.open_endpoint(Place(rank, None), None, {}) for rank in range(5)]
    assert chosen == [0, 1, 2, 0, 1]
    assert _placement.open_endpoint(Place(1, None), "mlx5_2", {}) == "mlx5_2"
