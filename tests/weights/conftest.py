import asyncio
import threading

import pytest

from support.ranks import TIMEOUT, eventually
from uccl_py._weights import stripe
from uccl_py._weights.channel import Channel
from weights.rig import Rig


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


class Gate(threading.Event):
    """Until it is set, publishers send no more than the first two pieces of a stripe."""

    def __init__(self):
        super().__init__()
        self.relays = 0  # how many workers have asked another for a stripe
        self.waiting = 0  # how many stripes it has held up

    def until(self, waiting, relays=0):
        eventually(lambda: self.waiting >= waiting and self.relays >= relays)


@pytest.fixture
def gate(rig, monkeypatch):
    gate, send_pieces = Gate(), Channel.send_pieces

    async def held_up(channel, numbers, depth, buffer_of):
        is_relay = threading.current_thread().name.endswith("subscriber")
        gate.relays += is_relay

        async def gated(number):
            gate.waiting += number == 2 and not is_relay
            while number >= 2 and not is_relay and not gate.is_set():
                await asyncio.sleep(0.005)
            return await buffer_of(number)

        await send_pieces(channel, numbers, depth, gated)

    monkeypatch.setattr(Channel, "send_pieces", held_up)
    # On a busy machine, a relay that is merely starved must not be left.
    monkeypatch.setattr(stripe, "_SILENT_BEATS_MAX", 4 * TIMEOUT)
    return gate
