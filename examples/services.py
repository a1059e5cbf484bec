"""Two services exchange tensors in asyncio. Clients may come and go as they please.

    python examples/services.py serve /tmp/scaler &
    python examples/services.py ask /tmp/scaler

The file stands in for a service directory: it carries the server's handle to its clients.
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np

import uccl_py

ELEMENTS_MAX = 1 << 20


async def answer(endpoint: uccl_py.Endpoint, requests: uccl_py.Flow) -> None:
    """A flow goes one way, so a client's first message is the handle for its replies."""
    handle, tensor = bytearray(256), np.empty(ELEMENTS_MAX, np.float32)
    try:
        with requests:
            size = await requests.recv_async(handle)
            with await endpoint.connect_async(bytes(handle[:size])) as replies:
                while True:
                    count = await requests.recv_async(tensor) // tensor.itemsize
                    await replies.send_async(2 * tensor[:count])
    except uccl_py.Error as error:
        print(f"a client has left: {error}", flush=True)


async def serve(endpoint: uccl_py.Endpoint, listener: uccl_py.Listener, path: Path) -> None:
    draft = path.with_name(path.name + ".new")
    draft.write_bytes(listener.handle)
    draft.replace(path)
    print(f"serving on {endpoint.device}", flush=True)
    clients = set()
    while True:
        client = asyncio.create_task(answer(endpoint, await listener.accept_async()))
        clients.add(client)
        client.add_done_callback(clients.discard)


async def ask(endpoint: uccl_py.Endpoint, listener: uccl_py.Listener, path: Path) -> None:
    with await endpoint.connect_async(path.read_bytes()) as requests:
        await requests.send_async(listener.handle)
        with await listener.accept_async() as replies:
            for count in (4, ELEMENTS_MAX):
                tensor, reply = np.ones(count, np.float32), np.empty(count, np.float32)
                exchange = asyncio.gather(requests.send_async(tensor), replies.recv_async(reply))
                await asyncio.wait_for(exchange, 60)
                print(f"sent a sum of {tensor.sum():.0f}, and got back {reply.sum():.0f}")


def main() -> None:
    roles = {"serve": serve, "ask": ask}
    parser = argparse.ArgumentParser(description="Two services exchange tensors.")
    parser.add_argument("role", choices=roles)
    parser.add_argument("handle_file", type=Path)
    arguments = parser.parse_args()
    with uccl_py.Endpoint() as endpoint, endpoint.listen() as listener:
        asyncio.run(roles[arguments.role](endpoint, listener, arguments.handle_file))


if __name__ == "__main__":
    main()
