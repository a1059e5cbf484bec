"""An emulated NCCL communicator: one context, a service thread, a progress thread and a GPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from uccl_bench.errors import BenchError, UsageError
from uccl_bench.nccl.library import Table
from uccl_bench.nccl.proxy_emulator.connections import AllGather, Connections
from uccl_bench.nccl.proxy_emulator.net import HOST, UNSET, Net
from uccl_bench.nccl.proxy_emulator.replay import Options, Outcome, Replay
from uccl_bench.nccl.proxy_emulator.traffic import Transfer

# setNetAttr's masks of ncclFunc_t
_ALL_REDUCE, _SEND_AND_RECEIVE = 1 << 4, 1 << 6 | 1 << 7


class Communicator:
    """`device` is an index, or None to spread a host's ranks over its devices by `local_rank`.

    Two or more indexes in `fused` replace it with one virtual device that is made of those.
    """

    def __init__(
        self,
        table: Table,
        rank: int,
        all_gather: AllGather,
        *,
        device: int | None = None,
        fused: Sequence[int] = (),
        local_rank: int = 0,
        timeout: float = 60.0,
    ) -> None:
        self.rank = rank
        self.timeout = timeout
        self._all_gather = all_gather
        self._replay: Replay | None = None
        self._closed = False
        self._algorithms = UNSET  # NCCL repeats the last collective's for sends and receives
        self.net = Net(table)
        try:
            if len(fused) > 1:
                device = self.net.make_virtual_device(*fused)
            self.device = _choose_device(self.net, device, local_rank)
        except BenchError:
            self.net.finalize()
            raise
        self._connections = Connections(self.net, rank, self.device, timeout)
        self._service, self._progress, self._gpu = (ThreadPoolExecutor(1) for _ in range(3))

    def connect(self, transfers: Sequence[Transfer]) -> None:
        """Makes the connections that an operation needs. Every rank must call it.

        Another operation may be running meanwhile.
        """
        self._service.submit(self._connections.open, transfers, self._all_gather).result()

    def start(self, transfers: Sequence[Transfer], options: Options) -> Replay:
        """Starts an operation in the background. The one before it must have ended."""
        subs = self._connections.bind(transfers, options.rounds)
        operations = _SEND_AND_RECEIVE
        if transfers and transfers[0].algorithm is not None:
            operations, self._algorithms = _ALL_REDUCE, 1 << transfers[0].algorithm
        peers = len({transfer.peer for transfer in transfers}) or 1
        self._progress.submit(self.net.set_net_attr, peers, 1, operations, self._algorithms)
        self._replay = Replay(self.net, subs, options, self._progress, self._gpu)
        return self._replay

    def run(self, transfers: Sequence[Transfer], options: Options) -> Outcome:
        outcome = self.start(transfers, options).wait(self.timeout)
        self._replay = None  # Its memory grows with the operation, and would look like a leak.
        return outcome

    def close(self) -> None:
        """Destroys the communicator, which aborts it if an operation is under way."""
        if self._closed:
            return
        self._closed = True
        if self._replay is not None:
            self._replay.abort()
        try:
            self._service.submit(self._connections.close).result()
        finally:
            for thread in (self._progress, self._gpu, self._service):
                thread.shutdown()
        self.net.finalize()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            self.close()
        except BenchError:
            if kind is None:  # else it would hide the failure that led to it
                raise


def _choose_device(net: Net, device: int | None, local_rank: int) -> int:
    count = net.devices()
    if count < 1:
        raise BenchError(f"{net.name} found no device; NCCL_DEBUG=INFO may say why")
    if device is None:
        device = local_rank % count
    elif not 0 <= device < count:
        raise UsageError(f"{net.name} has no device {device}; choose from 0 to {count - 1}")
    fields = net.properties(device).fields
    if not fields["ptrSupport"] & HOST or fields["netDeviceType"] or fields["maxRecvs"] < 1:
        raise BenchError(
            f"{net.name}'s device {fields['name']} cannot be driven without a GPU: it must take "
            "host memory, need no device-side code, and have a maxRecvs of at least 1"
        )
    return device
