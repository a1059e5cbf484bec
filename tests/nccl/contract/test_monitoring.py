"""The plugin's engines report, and dump, with no help from Python."""

import os

import pytest

from nccl.contract.connections import carry, drive, until
from nccl.contract.setups import PLAIN, SANITIZED, under
from uccl_bench.nccl.proxy_emulator.net import NetError


@under(PLAIN, SANITIZED)
def test_reports__follow_traffic_a_stall_and_an_error(rig):
    def says(folder, *words):
        texts = [path.read_text() for path in rig.folder.glob(folder)]
        return any(all(word in text for word in words) for text in texts)

    os.environ["UCCL_PY_WATCH_DIR"] = str(rig.folder / "live")
    os.environ["UCCL_PY_DUMP_DIR"] = str(rig.folder / "dumps")
    os.environ["UCCL_PY_STALL_TIME"] = "0.2"
    sender, receiver = rig.connect()
    for _ in range(20):
        carry(sender, receiver, bytes(100_000))
    until(lambda: says("live/*.live", '"bytes_received":2000000'))
    receiver.receive(receiver.buffer(0, 1000))
    receiver.post()
    until(lambda: says("dumps/*.json", '"waiting_for":"message"', '"error":""'))
    sender.close()
    with pytest.raises(NetError):
        drive(receiver)
    assert says("dumps/*.json", "closed the flow")
    rig.close()
    assert not os.listdir(rig.folder / "live")
