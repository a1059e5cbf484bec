"""Posting order decides who goes first, if the setting is on and NCCL announces a tree."""

import os

from nccl.contract import connections
from nccl.contract.setups import PLAIN, under

ALL_REDUCE, SEND = 1 << 4, 1 << 6
TREE, RING, PAT = 1 << 0, 1 << 1, 1 << 6
SIZES = 16 << 20, 4 << 20


def abandon_requests(rig, sender, receiver):
    """Closes a comm of each kind that has requests pending."""
    sending, receiving = rig.connect(sender, receiver)[0], rig.connect(sender, receiver)[1]
    for _ in range(connections.DEPTH):
        sending.send(sending.buffer(0, 1 << 16))
        receiving.receive(receiving.buffer(0, 1 << 16))
    for end, close in ((sending, sender.close_send), (receiving, receiver.close_recv)):
        connections.until(end.post)
        close(end.comm)
        end.comm = 0


def count_overtakes(rig, announcements):
    """For each announcement, how many times of five a message overtook a longer, earlier one."""
    sender, receiver = rig.net(0), rig.net(1)
    senders, receivers = zip(*(rig.connect(sender, receiver, size) for size in SIZES), strict=True)
    abandon_requests(rig, sender, receiver)  # these must not count towards later priorities

    def overtaken():
        for ends, post in ((receivers, connections.End.receive), (senders, connections.End.send)):
            for end, size in zip(ends, SIZES, strict=True):
                post(end, end.buffer(0, size))
                assert end.post()
        connections.until(receivers[1].step)
        found = not receivers[0].step()
        connections.drive(*senders, *receivers)
        return found

    counts = []
    for operations, algorithms in announcements:
        for net in (sender, receiver):
            net.set_net_attr(2, 2, operations, algorithms)
        counts.append(sum(overtaken() for _ in range(5)))
    return counts


@under(PLAIN)
def test_stagger__follows_what_nccl_announces(rig):
    os.environ["UCCL_PY_STAGGER"] = "on"
    others = [(ALL_REDUCE, RING), (SEND, TREE), (ALL_REDUCE, PAT), (-1, -1)]
    counts = count_overtakes(rig, [(ALL_REDUCE, TREE), *others])
    assert [count > 1 for count in counts] == [False, True, True, True, True], counts


@under(PLAIN)
def test_stagger__is_off_by_default(rig):
    assert count_overtakes(rig, [(ALL_REDUCE, TREE)])[0] > 1
