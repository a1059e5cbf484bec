"""A UD cq qp made with pyverbs alone, for the system's Python to run.

It prints its number, then obeys one JSON command a line: send these bytes, or wait for a datagram.
"""

import importlib
import ipaddress
import json
import sys
import time

from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

QKEY = 0x55435059
SLOT, SLOTS = 4200, 256


def constant(kind, name):
    try:
        return getattr(importlib.import_module("pyverbs.enums"), name)
    except (ImportError, AttributeError):
        return getattr(getattr(importlib.import_module("pyverbs.libibverbs_enums"), kind), name)


def poll_one(cq, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        count, completions = cq.poll()
        if count:
            assert completions[0].status == 0
            return completions[0]
        time.sleep(0.005)
    return None


class Client:
    def __init__(self, device, gid_index):
        self.gid_index = gid_index
        self.context = Context(name=device)
        self.pd = PD(self.context)
        access = constant("ibv_access_flags", "IBV_ACCESS_LOCAL_WRITE")
        self.mr = MR(self.pd, SLOT * (SLOTS + 1), access)
        self.send_cq, self.recv_cq = CQ(self.context, SLOTS), CQ(self.context, SLOTS)
        init_attr = QPInitAttr(
            qp_type=constant("ibv_qp_type", "IBV_QPT_UD"),
            scq=self.send_cq,
            rcq=self.recv_cq,
            cap=QPCap(max_recv_wr=SLOTS),
        )
        attributes = QPAttr()
        attributes.qkey = QKEY
        self.qp = QP(self.pd, init_attr, attributes)
        for slot in range(1, SLOTS + 1):
            self.post_recv(slot)

    def post_recv(self, slot):
        sge = SGE(self.mr.buf + slot * SLOT, SLOT, self.mr.lkey)
        self.qp.post_recv(RecvWR(wr_id=slot, num_sge=1, sg=[sge]))

    def send(self, gid, qpn, traffic_class, data):
        target = GID(ipaddress.IPv6Address(bytes.fromhex(gid)).exploded)
        grh = GlobalRoute(dgid=target, sgid_index=self.gid_index, traffic_class=traffic_class)
        data = bytes.fromhex(data)
        self.mr.write(data, len(data))
        wr = SendWR(num_sge=1, sg=[SGE(self.mr.buf, len(data), self.mr.lkey)])
        with AH(self.pd, attr=AHAttr(gr=grh, is_global=1)) as ah:
            wr.set_wr_ud(ah, qpn, QKEY)
            self.qp.post_send(wr)
            assert poll_one(self.send_cq, 60)

    def receive(self, seconds):
        """Returns the next datagram with its 40-byte GRH, or None if none comes in time."""
        completion = poll_one(self.recv_cq, seconds)
        if completion is None:
            return None
        data = self.mr.read(completion.byte_len, completion.wr_id * SLOT)
        self.post_recv(completion.wr_id)
        return data.hex()


if __name__ == "__main__":
    client = Client(sys.argv[1], int(sys.argv[2]))
    print(client.qp.qp_num, flush=True)
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        print(json.dumps(getattr(client, command)(*arguments)), flush=True)
