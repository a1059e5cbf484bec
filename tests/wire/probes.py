"""Drives pairs of the probes that probe.pyx defines."""

from pathlib import Path

from nccl.contract.connections import until
from support import extension


def probe(nic, **settings):
    module = extension.load(Path(__file__).with_name("probe.pyx"))
    return module.Probe(hca=f"=fake{nic}", **settings)


def of_kind(end, kind):
    return [event for event in end.events if event.kind == kind]


def wait_for(end, kind, count=1):
    """Polls until there are `count` events of a kind. Returns them, and forgets all events."""
    until(lambda: end.poll() or len(of_kind(end, kind)) >= count)
    found = of_kind(end, kind)
    end.events.clear()
    return found


def open_pair(pipes=0, **settings):
    """A sender on fake0 and a receiver on fake1, with empty CQs, and pipes numbered from 1."""
    sender, receiver = probe(0, **settings), probe(1, **settings)
    sender.send(receiver, 0)
    until(lambda: sender.poll() or receiver.poll() or receiver.events)
    for kind in ("create", "accept", "connect"):
        end, peer = (receiver, sender) if kind == "accept" else (sender, receiver)
        for pipe in range(1, pipes + 1):
            end.command(kind, pipe, peer)
        wait_for(end, "done", pipes)
    return sender, receiver
