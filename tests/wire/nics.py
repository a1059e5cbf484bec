"""What the tests on the stand-in for verbs share."""

import itertools
import os

import uccl_py
from nccl.contract.connections import connect, until
from nccl.contract.setups import Setup, under
from support.fake_verbs import PROFILES, FakeVerbs, GpuMemory
from uccl_bench.nccl.proxy_emulator.net import CUDA, Buffer

SIZE = 4 << 20
LONG_QP_TIMEOUT = "10 s"  # so that no pipe is fenced just because the machine is busy
DIRECT = [name for name, (_, traits) in PROFILES.items() if traits.get("max_srq")]
_distinct = itertools.count(200)


def on(*profiles):
    """Runs a test under these profiles, or all. The plugin gets the best wire that each can run."""
    return under(
        Setup("direct" if name in DIRECT else "ud", stand_in=True, profile=name)
        for name in profiles or PROFILES
    )


def more_nics(rig, count, **options):
    """Replaces the rig's two NICs, before anything has used them."""
    (rig.folder / "more").mkdir()
    rig.verbs = FakeVerbs(rig.folder / "more", count, profile=rig.setup.profile, **options)
    os.environ.update(rig.verbs.environment())
    return rig.verbs.nics


def endpoint(nic, wire=None, **settings):
    """Opens an endpoint with an engine of its own, which a distinct peer timeout ensures.

    It names the NIC's best wire by default, since with `auto` its peers would share memory.
    """
    settings = {"hca": f"=fake{nic}", "peer_timeout": next(_distinct), **settings}
    return uccl_py.Endpoint(wire or uccl_py.devices("auto", **settings)[0].wire, **settings)


def start(rig, sender, receiver, size=SIZE):
    """Posts a receive and a send of random bytes, and returns those bytes."""
    message = rig.random.randbytes(size)
    receiver.wipe()
    receiver.receive(receiver.buffer(0, size))
    sender.put(0, message)
    receiver.post()
    sender.post()
    return message


def logged(net, words):
    """Waits for the plugin to log a line with these words, and returns it."""
    return until(lambda: next((text for _, text in net.log() if words in text), None))


class GpuLink:
    """A connection through the plugin, with a buffer of "GPU" memory at either end."""

    def __init__(self, rig, size=1 << 20):
        self.sender, self.receiver = rig.net(0), rig.net(1)
        self.out, self.into = connect(self.sender, self.receiver)
        self._memory = GpuMemory(size), GpuMemory(size)
        self.source, self.target = (
            Buffer(memory.address, size, 0, net.register(comm, memory.address, size, CUDA))
            for net, comm, memory in zip(
                (self.sender, self.receiver), (self.out, self.into), self._memory, strict=True
            )
        )
