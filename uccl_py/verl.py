"""veRL's checkpoint engine "uccl_py". veRL imports this by itself, as one of its plugins."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

import ray
import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

from uccl_py._bootstrap.placement import Placement, open_endpoint
from uccl_py._errors import UsageError
from uccl_py._settings import DeviceChoice, Setting
from uccl_py._weights.publisher import Publisher
from uccl_py._weights.subscriber import Subscriber

__all__ = ["BACKEND", "Engine"]

BACKEND = "uccl_py"

_Arguments = dict[str, list[Any]]  # for each argument of a method, a value for each rank


class Engine(CheckpointEngine):  # type: ignore[misc]
    """Each trainer publishes its share of every tensor, and each rollout worker streams them all.

    Args:
        bucket_size: how many bytes a rollout worker may buffer.
        is_master: ignored, since all trainers send.
        device, **settings: those of `Communicator`, from `engine_kwargs.uccl_py`.

    Attributes:
        endpoint: has the connections, which outlive each update, and their `stats()`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        device: DeviceChoice = None,
        **settings: Setting,
    ) -> None:
        self.bucket_size = bucket_size
        placement = Placement(int(os.environ.get("RANK", 0)), ray.util.get_node_ip_address())
        self.endpoint = open_endpoint(placement, device, settings)
        self._publisher: Publisher | None = None
        self._subscriber: Subscriber | None = None
        self._handles: list[bytes] = []
        self._share = (0, 1)
        self._version = 0

    def prepare(self) -> dict[str, Any]:
        # Only `build_topology` knows who the trainers are, so every engine is ready to be one.
        self._publisher = self._publisher or Publisher(endpoint=self.endpoint)
        self.finalize()  # veRL leaves that out after an update has failed.
        return {"handle": self._publisher.handle, "version": self._version}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[_Arguments, _Arguments]:
        trainers, workers = actor_wg_world_size, rollout_world_size
        # Updates are counted here, because veRL's `global_steps` may repeat, go back or be None.
        version = 1 + max(each["version"] for each in metadata)
        shares = [(rank, trainers) for rank in range(trainers)]
        handles = [each["handle"] for each in metadata[:trainers]]
        return (
            {"version": [version] * trainers, "share": shares},
            {"version": [version] * workers, "handles": [handles] * workers},
        )

    def init_process_group(
        self, version: int, share: tuple[int, int] = (0, 1), handles: list[bytes] | None = None
    ) -> None:
        self._version, self._share = version, share
        if handles and handles != self._handles:
            if self._subscriber:
                self._subscriber.close()
            self._subscriber, self._handles = Subscriber(handles, endpoint=self.endpoint), handles

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> None:
        """Keeps a copy of this trainer's share until `finalize`, and waits for no worker."""
        if (publisher := self._publisher) is None:
            raise UsageError("call prepare and init_process_group before send_weights")
        try:
            await publisher.publish_async(weights, self._version, share=self._share)
        except BaseException:
            self._publisher = None
            publisher.close()  # Otherwise the workers would go on waiting for this version.
            raise

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncGenerator[tuple[str, torch.Tensor], None]:
        """Yields new tensors in the trainers' order, on the current GPU if there is one."""
        if self._subscriber is None:
            raise UsageError("call prepare and init_process_group before receive_weights")
        device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
        stream = self._subscriber.stream_async(
            self._version, device=torch.device(device), buffer_bytes=self.bucket_size
        )
        async with aclosing(stream):
            async for pair in stream:
                yield pair

    def finalize(self) -> None:
        """Gives back the update's memory, and keeps the connections."""
        if self._publisher:
            self._publisher.withdraw()
        self.endpoint.empty_cache()
        torch.cuda.empty_cache()


CheckpointEngineRegistry.register(BACKEND)(Engine)
