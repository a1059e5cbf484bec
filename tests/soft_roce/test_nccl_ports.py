"""The real libnccl on two hosts with two NICs each: rxe_h0 and rxe_h1, and rxe_h2 and rxe_h3."""

import contextlib

import pytest

from nccl.cards import put_on_one_card
from nccl.real.job import TIMEOUT_SECONDS, needs_x86, plugin_environment
from nccl.real.two_nics import BOTH, RECEIVER, SENDER, check_all_reduces
from soft_roce.rig import TOOLS, shell
from soft_roce.test_rails import HOSTS, bytes_sent, ip

pytestmark = [pytest.mark.soft_roce, pytest.mark.timeout(TIMEOUT_SECONDS + 20), needs_x86]


class Leaves:
    def sent(self):
        return [[bytes_sent(f"rxe_h{2 * host + nic}") for nic in (0, 1)] for host in (0, 1)]

    @contextlib.contextmanager
    def cut(self, hosts):
        rules = [f"{way} 10.0.{2 * h}.1 blackhole" for h in hosts for way in ("from", "to")]
        ip(*(f"rule add {rule}" for rule in rules), namespace="leaf0")
        try:
            yield
        finally:
            ip(*(f"rule delete {rule}" for rule in rules), namespace="leaf0")


@pytest.fixture(scope="module")
def leaves(guest):
    shell(f"{TOOLS}/fabric up --hosts 4 --rate 1000")
    yield Leaves()
    shell(f"{TOOLS}/fabric down")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["direct-fused", "direct-spare", "ud-fused", "ud-spare"])
def test_all_reduce__outlives_a_nic_at_either_end_or_both(leaves, tmp_path, case):
    wire, fused = case.split("-")[0], case.endswith("fused")

    def enter(host):
        if fused:
            put_on_one_card(tmp_path / str(host), "infiniband", HOSTS[host][1:].split(","))

    environment = plugin_environment(wire) | {"UCCL_PY_PATHS": "2"}
    if fused:  # a second port is used only when the first is full, which rxe's never is
        environment["UCCL_PY_LINK_RATE"] = "8 Mbit/s"
    environments = [environment | {"NCCL_IB_HCA": nics} for nics in HOSTS]
    cuts = SENDER, RECEIVER, BOTH
    slowly = "--poll-seconds", 0.01
    check_all_reduces(leaves, environments, fused, 1 << 18, cuts, *slowly, enter=enter)
