"""A call costs no more because many others are outstanding.

These compare CPU times, with a margin that only a walk over all of the others would exceed.
"""

import asyncio
import time

import pytest

from support.ranks import TIMEOUT

ROUNDS, MARGIN = 100, 4


async def cost(step):
    """The least of several measurements, since noise only adds."""
    costs = []
    for _ in range(5):
        before = time.process_time()
        for _ in range(ROUNDS):
            await step()
        costs.append(time.process_time() - before)
    return min(costs)


@pytest.mark.parametrize("others", ["sends", "receives", "awaits", "accepts"])
def test_cost__does_not_grow_with(loop, others):
    endpoint, listener, out, into = loop
    buffer = bytearray(600)

    async def message():
        for request in out.isend(buffer), into.irecv(buffer):
            request.wait(TIMEOUT)

    async def awaited():
        await asyncio.gather(out.isend(buffer), into.irecv(buffer))

    async def flow():
        with await endpoint.connect_async(listener.handle):
            await asyncio.sleep(0)

    step, count, start = {
        "sends": (message, 50_000, lambda tag: out.isend(buffer, tag)),
        "receives": (message, 50_000, lambda tag: into.irecv(buffer, tag)),
        "awaits": (awaited, 20_000, lambda tag: asyncio.create_task(into.recv_async(buffer, tag))),
        "accepts": (flow, 1500, lambda tag: asyncio.create_task(listener.accept_async())),
    }[others]

    async def main():
        alone = await cost(step)
        outstanding = [start(tag) for tag in range(1, count)]
        await asyncio.sleep(0)
        assert await cost(step) < MARGIN * alone, f"beside {len(outstanding)} {others}"

    asyncio.run(main())


@pytest.mark.parametrize("others", ["arrived", "moved", "groups"])
def test_cost__of_cancelling_does_not_grow_with_earlier_receives(loop, others):
    _, _, out, into = loop
    buffer = bytearray(1)

    async def step():
        assert into.irecv(buffer).cancel()
        request = into.irecv(buffer)
        out.isend(b"a")
        request.wait(TIMEOUT)

    alone = asyncio.run(cost(step))
    group = [buffer] * 2
    earlier = [
        into.irecv_group(group) if others == "groups" else into.irecv(buffer) for _ in range(10_000)
    ]
    if others == "moved":
        assert earlier.pop(0).cancel()
    for send in [out.isend(b"a") for _ in range(len(earlier) * (1 + (others == "groups")))]:
        send.wait(TIMEOUT)
    assert asyncio.run(cost(step)) < MARGIN * alone
