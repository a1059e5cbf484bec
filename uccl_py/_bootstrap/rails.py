"""Puts the ranks of a communicator on NICs that can reach each other.

Each rank starts on the NIC nearest its GPU. Where rails are not routed to each other, or a host has
lost a NIC, those may be on different networks. Addresses cannot tell, so the ranks try: each calls
one on the next host. If any call goes unanswered they all move to one rail, the first of rank 0's
that every rank is on. If there is none they stay, and connecting gives the error. On the udp wire
every address that the filters allow counts as a NIC.
"""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Protocol

from uccl_py import _native
from uccl_py._bootstrap.addresses import plain, shared_bits
from uccl_py._bootstrap.placement import (
    Place,
    choices,
    host_id,
    label,
    open_device,
    open_endpoint,
    udp_devices,
)
from uccl_py._bootstrap.sockets import Deadline
from uccl_py._endpoint import Endpoint
from uccl_py._errors import DeviceError, PeerError, UsageError, WaitTimeoutError
from uccl_py._settings import Setting, to_overrides

# How long a call may go unanswered: this, or a quarter of the connect timeout if that is less.
_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.002


class Gathering(Protocol):
    place: Place

    @property
    def rank(self) -> int: ...

    def exchange(self, handle: bytes) -> list[bytes]: ...


def open_together(
    meeting: Gathering, device: str | int | None, settings: Mapping[str, Setting]
) -> Endpoint:
    """Opens this rank's endpoint. Every rank calls it; one that names a device stays on that."""
    endpoint = open_endpoint(meeting.place, device, settings)
    try:
        rails = _Rails(meeting, endpoint, device is None, settings)
        common = None if rails.are_joined() else rails.find_common()
    except BaseException:
        endpoint.close()
        raise
    if common is None:
        return endpoint
    endpoint.close()
    return open_device(common, settings)


def _alternatives(
    place: Place, own: Mapping[str, Any], free: bool, settings: Mapping[str, Setting]
) -> list[dict[str, Any]]:
    if own["wire"] != "udp":
        return [each for each in choices(settings) if free and label(each) != label(own)]
    return [
        each
        for each in udp_devices(place, settings)
        if (free or each["name"] == own["name"])
        and each["address"] != own["address"]
        and not plain(each["address"]).is_loopback
    ]


def _callee(rank: int, hosts: Sequence[str]) -> int:
    """The next rank on another host, since one host's NICs may reach each other inside it."""
    following = [(rank + step) % len(hosts) for step in range(1, len(hosts))]
    return next((other for other in following if hosts[other] != hosts[rank]), following[0])


class _Rails:
    def __init__(
        self, meeting: Gathering, endpoint: Endpoint, free: bool, settings: Mapping[str, Setting]
    ) -> None:
        self._meeting = meeting
        self._endpoint = endpoint
        self._settings = settings
        own = endpoint._native.device
        self._devices = [own, *_alternatives(meeting.place, own, free, settings)]
        in_force = _native.settings(to_overrides(settings))
        self._patience = min(_ANSWER_SECONDS, in_force["connect_timeout"] / 4) or _ANSWER_SECONDS
        self._gap = ""

    def are_joined(self) -> bool:
        """False if some rank cannot reach another, and moving might help."""
        with self._endpoint.listen() as listener:
            offer = (listener.handle.hex(), self._endpoint.device, len(self._devices), host_id())
            handles, names, counts, hosts = zip(*self._share(offer), strict=True)
            if len(counts) == 1 or max(counts) == 1:
                return True
            following = handles[_callee(self._meeting.rank, hosts)]
            answered = self._share(self._first_to_reach([self._endpoint], following) is not None)
        if all(answered):
            return True
        caller = answered.index(False)
        called = _callee(caller, hosts)
        self._gap = (
            f"rank {caller} on {names[caller]} cannot reach rank {called} on {names[called]}"
        )
        return False

    def find_common(self) -> Mapping[str, Any] | None:
        """This rank's device on a rail that every rank has, if there is one."""
        leads = self._meeting.rank == 0
        settings = {name.lower(): value for name, value in self._settings.items()}
        if self._endpoint.wire == "udp":  # where each path takes a port and an open file
            settings["paths"] = 1
        with ExitStack() as stack:
            endpoints = [self._endpoint]
            for device in self._devices[1:]:
                try:
                    opened = open_device(device, settings)
                except DeviceError:  # this one is only an alternative
                    continue
                endpoints.append(stack.enter_context(opened))
            offers = [
                (stack.enter_context(each.listen()).handle.hex(), each._native.device)
                for each in (endpoints if leads else ())
            ]
            for handle, target in self._share(offers)[0]:
                found = self._endpoint_towards(endpoints, handle, target["address"])
                if all(self._share(found is not None)):
                    assert found is not None
                    if leads:
                        self._warn(target)
                    return found._native.device
        return None

    def _endpoint_towards(
        self, endpoints: Sequence[Endpoint], handle: str, address: str
    ) -> Endpoint | None:
        def likeness(endpoint: Endpoint) -> int:
            return shared_bits(endpoint._native.device["address"], address)

        likeliest = sorted(endpoints, key=likeness, reverse=True)
        # Within rank 0's host any interface may seem to reach any other.
        if likeliest[0]._native.device["address"] == address:
            del likeliest[1:]
        return self._first_to_reach(likeliest, handle)

    def _first_to_reach(self, endpoints: Sequence[Endpoint], handle: str) -> Endpoint | None:
        deadline = Deadline(self._patience)
        with ExitStack() as stack:
            calls = {}
            for endpoint in endpoints:
                try:
                    flow = endpoint._native.connect(bytes.fromhex(handle), 0)
                except (PeerError, UsageError):  # another wire or address family
                    continue
                calls[endpoint] = stack.enter_context(closing(flow))
            while calls:
                last_look = not deadline.left()
                for endpoint, flow in list(calls.items()):
                    try:
                        flow.wait_open(0)
                    except WaitTimeoutError:
                        continue
                    except PeerError:
                        del calls[endpoint]
                    else:
                        return endpoint
                if last_look:
                    break
                time.sleep(_POLL_SECONDS)
        return None

    def _share(self, value: Any) -> list[Any]:
        return [json.loads(each) for each in self._meeting.exchange(json.dumps(value).encode())]

    def _warn(self, device: Mapping[str, Any]) -> None:
        if len(choices(self._settings)) > 1:
            _native.warn(
                f"{self._gap}, so all ranks of this communicator share the rail of rank 0's "
                f"{device['name']}. To use every NIC, route between the rails, or make a "
                "communicator for each; `uccl-bench doctor` shows which NICs reach which"
            )
        else:
            _native.warn(
                f"{self._gap}, so the ranks use the network of rank 0's {device['address']} on "
                f"{device['name']}. Name it in UCCL_PY_IFNAME or UCCL_PY_ADDR_RANGE to start sooner"
            )
