"""The plugin's engines report, and dump, with no help from Python."""

import json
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


@under(PLAIN)
def test_receives__are_early_until_the_operation_sends(rig):
    def wait_for_peer():
        for path in rig.folder.glob("live/*.live"):
            for peer in json.loads(path.read_text())["peers"]:
                if peer.get("waiting_for") == "message":
                    return peer
        return {}

    os.environ["UCCL_PY_WATCH_DIR"] = str(rig.folder / "live")
    os.environ["UCCL_PY_STALL_TIME"] = "0.2"
    ours, theirs = rig.net(0), rig.net(1)
    (_, incoming), (outgoing, far_end) = rig.connect(theirs, ours), rig.connect(ours, theirs)
    incoming.receive(incoming.buffer(0, 1000))
    incoming.post()
    until(lambda: wait_for_peer().get("early"))
    assert wait_for_peer()["waits"]["early_ns"] > 0
    assert wait_for_peer()["waiting_in"]["name"].startswith("NCCL")
    carry(outgoing, far_end, bytes(1000))
    until(lambda: wait_for_peer().get("early") == 0)
    before = wait_for_peer()["waits"]
    until(lambda: wait_for_peer()["waits"]["program_ns"] > before["program_ns"])
    assert wait_for_peer()["waits"]["early_ns"] == before["early_ns"]
