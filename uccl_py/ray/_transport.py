"""Ray's tensor transport. Each object has a publisher, from which its readers pull."""

import threading
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from uccl_py._bootstrap.placement import Placement, open_endpoint
from uccl_py._errors import IncompleteError, UsageError, WaitTimeoutError
from uccl_py._weights.publisher import Publisher
from uccl_py._weights.subscriber import Subscriber
from uccl_py.ray._group import BACKEND


@dataclass
class _Source(TensorTransportMetadata):  # type: ignore[misc]
    """What Ray tells the readers of an object."""

    devices: tuple[str, ...] = ()  # "cpu" or "cuda", for each tensor
    handle: bytes = b""


@dataclass
class _Fetch(FetchRequest):  # type: ignore[misc]
    handle: bytes


def _by_name(tensors: list[Any]) -> dict[str, Any]:
    return {f"tensor {number}": tensor for number, tensor in enumerate(tensors)}


class Transport(TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._host: Publisher | None = None
        self._publishers: dict[str, Publisher] = {}  # by object id
        self._readers: dict[Subscriber, str] = {}  # with the id of the object that each pulls

    def tensor_transport_backend(self) -> str:
        return BACKEND

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def _open(self) -> Publisher:
        """Has the endpoint and the thread for all objects. A mere caller of actors needs none."""
        with self._lock:
            if self._host is None:
                placement = Placement(0, ray.util.get_node_ip_address())
                self._host = Publisher(endpoint=open_endpoint(placement, None, {}))
            return self._host

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Source:
        if not rdt_object:
            return _Source([])
        if obj_id not in self._publishers:  # Ray asks again if it retries the task.
            # There are no checksums, because Ray lets an actor change a tensor that it returned.
            publisher = Publisher(beside=self._open(), check=False)
            publisher.publish(
                _by_name([each.resolve_conj().resolve_neg() for each in rdt_object]), 0
            )
            self._publishers[obj_id] = publisher
        kinds = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        devices = tuple(tensor.device.type for tensor in rdt_object)
        return _Source(kinds, devices[0], devices, self._publishers[obj_id].handle)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: _Source, tensors: object) -> None:
        if publisher := self._publishers.pop(obj_id, None):
            publisher.close()

    def send_multiple_tensors(
        self, tensors: object, tensor_transport_metadata: _Source, communicator_metadata: object
    ) -> None:
        raise UsageError(f"{BACKEND} is one-sided, so readers pull and nobody sends")

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Source,
        communicator_metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        return self.wait_fetch_complete(
            self.fetch_multiple_tensors(obj_id, tensor_transport_metadata, None, target_buffers)
        )

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Source,
        communicator_metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        """Starts nothing, because only the wait knows the timeout of `ray.get`."""
        source = tensor_transport_metadata
        tensors = target_buffers or [
            torch.empty(shape, dtype=dtype, device=device)
            for (shape, dtype), device in zip(source.tensor_meta, source.devices, strict=True)
        ]
        return _Fetch(obj_id, tensors, source.handle)

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Any]:
        tensors: list[Any] = fetch_request.tensors
        if not tensors:
            return tensors
        with Subscriber(fetch_request.handle, endpoint=self._open().endpoint) as subscriber:
            self._readers[subscriber] = fetch_request.obj_id
            try:
                subscriber.pull(0, _by_name(tensors), timeout=None if timeout < 0 else timeout)
            except IncompleteError as error:
                if isinstance(error.__cause__, TimeoutError):  # Ray looks for that type.
                    raise WaitTimeoutError(str(error)) from None
                raise
            finally:
                del self._readers[subscriber]
        return tensors

    def abort_transport(self, obj_id: str, communicator_metadata: object) -> None:
        for subscriber, pulled in self._readers.copy().items():
            if pulled == obj_id:
                subscriber.close()
