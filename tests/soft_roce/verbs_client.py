"""A UD queue pair made with pyverbs alone, for the system's Python to run.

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

QUEUE_KEY = 0x55435059
SLOT, SLOTS = 4200, 256


def constant(kind, name):
    try:
        return getattr(importlib.import_module("pyverbs.enums"), name)
    except (ImportError, AttributeError):
        return getattr(getattr(importlib.import_module("pyverbs.libibverbs_enums"), kind), name)


def complete(queue, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        count, completions = queue.poll()
        if count:
            assert completions[0].status == 0
            return completions[0]
        time.sleep(0.005)
    return None


class Client:
    def __init__(self, device, gid_index):
        self.gid_index = gid_index
        self.context = Context(name=device)
        self.domain = PD(self.context)
        access = constant("ibv_access_flags", "IBV_ACCESS_LOCAL_WRITE")
        self.memory = MR(self.domain, SLOT * (SLOTS + 1), access)
        self.sent, self.received = CQ(self.context, SLOTS), CQ(self.context, SLOTS)
        shape = QPInitAttr(
            qp_type=constant("ibv_qp_type", "IBV_QPT_UD"),
            scq=self.sent,
            rcq=self.received,
            cap=QPCap(max_recv_wr=SLOTS),
        )
        attributes = QPAttr()
        attributes.qkey = QUEUE_KEY
        self.pair = QP(self.domain, shape, attributes)
        for slot in range(1, SLOTS + 1):
            self.post(slot)

    def post(self, slot):
        piece = SGE(self.memory.buf + slot * SLOT, SLOT, self.memory.lkey)
        self.pair.post_recv(RecvWR(wr_id=slot, num_sge=1, sg=[piece]))

    def send(self, gid, queue_pair, traffic_class, data):
        target = GID(ipaddress.IPv6Address(bytes.fromhex(gid)).exploded)
        route = GlobalRoute(dgid=target, sgid_index=self.gid_index, traffic_class=traffic_class)
        data = bytes.fromhex(data)
        self.memory.write(data, len(data))
        request = SendWR(num_sge=1, sg=[SGE(self.memory.buf, len(data), self.memory.lkey)])
        with AH(self.domain, attr=AHAttr(gr=route, is_global=1)) as handle:
            request.set_wr_ud(handle, queue_pair, QUEUE_KEY)
            self.pair.post_send(request)
            assert complete(self.sent, 60)

    def receive(self, seconds):
        """With its 40 bytes of network header."""
        completion = complete(self.received, seconds)
        if completion is None:
            return None
        data = self.memory.read(completion.byte_len, completion.wr_id * SLOT)
        self.post(completion.wr_id)
        return data.hex()


if __name__ == "__main__":
    client = Client(sys.argv[1], int(sys.argv[2]))
    print(client.pair.qp_num, flush=True)
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        print(json.dumps(getattr(client, command)(*arguments)), flush=True)
