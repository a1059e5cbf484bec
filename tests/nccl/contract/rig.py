"""What a test is given: hosts that have loaded the transport, and the network between them."""

import copy
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from nccl.contract import connections, network
from support.fake_verbs import FakeVerbs
from uccl_bench.nccl.proxy_emulator.communicator import Communicator
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.net import Net


class Rig:
    def __init__(self, setup, plugin, folder):
        self.setup, self.folder = setup, folder
        self._plugin = plugin
        self._nets, self._ends = [], []
        seed = int(os.environ.get("CONTRACT_SEED") or random.randrange(1 << 32))
        print(f"to make the same choices again, set CONTRACT_SEED={seed}", flush=True)
        self.random = random.Random(seed)
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
        os.environ["NCCL_CONF_FILE"] = os.devnull
        if setup.ours:
            os.environ["UCCL_PY_WIRE"] = setup.transport
        if setup.rdma:
            os.environ["NCCL_IB_HCA"] = f"={os.environ['SOFT_ROCE_DEVICE']}"
        elif setup.stand_in:
            self.verbs = FakeVerbs(folder, nics=2, profile=setup.profile)
            os.environ.update(self.verbs.environment(), NCCL_IB_HCA="=fake0")
        else:
            network.set_mtu(network.SMALL_MTU if setup.lossy else None)
            # The first rule makes sure that even the shortest test loses something.
            losses = ("numgen inc mod 97 == 1", "numgen random mod 100 < 3")
            network.drop(*losses * setup.lossy)

    def scaled(self, amount):
        """Less work where emulation or a sanitizer makes it slow."""
        return max(1, amount // (16 if self.setup.rdma else 4 if self.setup.sanitizer else 1))

    def source(self, host=0):
        """Each host loads its own copy of our plugin, and so has an engine of its own."""
        if not self.setup.ours:
            return self.setup.transport
        path = self.folder / f"host{host}.so"
        if not path.exists():
            shutil.copy(self._plugin, path)
        return str(path)

    def table(self, host=0):
        return Library(self.source(host), self.setup.version).table

    def net(self, host=0):
        """A new context, finalized when the test ends."""
        self._nets.append(Net(self.table(host)))
        return self._nets[-1]

    def end(self, net, comm, sending, size=1 << 17):
        self._ends.append(connections.End(net, comm, sending, size))
        return self._ends[-1]

    def connect(self, sender=None, receiver=None, size=1 << 17):
        """The two ends of a new connection, by default from host 0 to host 1."""
        sender, receiver = sender or self.net(0), receiver or self.net(1)
        comms = connections.connect(sender, receiver)
        return self.end(sender, comms[0], True, size), self.end(receiver, comms[1], False, size)

    def check_connection(self, sender=None, receiver=None):
        ends = self.connect(sender, receiver)
        connections.carry(*ends, self.random.randbytes(20_001))
        for end in ends:
            end.close()

    def ranks(self, count, work, tables=None):
        """Calls `work(communicator, barrier)` for each rank, on a thread; returns the results."""
        tables = tables or [self.table(host) for host in range(count)]
        barrier, gathered = (
            threading.Barrier(count, timeout=connections.TIMEOUT_SECONDS),
            [None] * count,
        )

        def main(rank):
            def all_gather(value):
                gathered[rank] = value
                barrier.wait()
                values = copy.deepcopy(gathered)
                barrier.wait()
                return values

            with ExitStack() as stack:
                try:
                    communicator = stack.enter_context(Communicator(tables[rank], rank, all_gather))
                    return work(communicator, barrier.wait)
                except BaseException as error:
                    errors.append(error)  # before closing makes the other ranks fail too
                    barrier.abort()
                    raise

        errors = []
        with ThreadPoolExecutor(count) as pool:
            futures = [pool.submit(main, rank) for rank in range(count)]
        if errors:
            raise errors[0]
        return [future.result() for future in futures]

    def finalize(self, net):
        for end in self._ends:
            if end.net is net:
                end.close()
        self._nets.remove(net)
        net.finalize()

    def close(self):
        while self._nets:
            self.finalize(self._nets[0])
        assert not self.setup.lossy or network.dropped() > 0
