"""Puts the ranks of a communicator on NICs that can reach each other.

Each rank starts on the NIC nearest its GPU. Where rails are not routed to each other, or a host has
lost a NIC, those may be on different networks. Addresses cannot show that, so each rank probes
a rank on the next host, by connecting to it. If any probe fails, all ranks move to one rail: the
first of rank 0's that every rank reaches. If there is none they stay, and connecting gives the
error. On the udp wire, every address that the settings allow counts as a NIC. A rank that
stripes over several NICs stays, since its engine finds for itself which of them connect.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from ipaddress import ip_address
from typing import Any

from uccl_py import _native
from uccl_py._bootstrap.addresses import common_prefix_bits, plain_ip
from uccl_py._bootstrap.placement import (
    Placement,
    candidate_devices,
    host_id,
    name_and_port,
    open_device,
    open_endpoint,
    udp_devices,
)
from uccl_py._bootstrap.rendezvous import Rendezvous
from uccl_py._bootstrap.sockets import Deadline
from uccl_py._endpoint import Endpoint
from uccl_py._errors import DeviceError, PeerError, UsageError, WaitTimeoutError
from uccl_py._settings import DeviceChoice, Setting, to_overrides

# A probe fails after this long, or after this share of the connect timeout if that is sooner.
_PROBE_SECONDS = 5.0
_PROBE_SHARE = 0.25
_POLL_SECONDS = 0.002


def open_reachable_endpoint(
    rendezvous: Rendezvous, device: DeviceChoice, settings: Mapping[str, Setting]
) -> Endpoint:
    """Opens this rank's endpoint. Every rank calls it. A rank that names a device never moves."""
    endpoint = open_endpoint(rendezvous.placement, device, settings)
    try:
        rails = _Rails(rendezvous, endpoint, device is None, settings)
        common = rails.find_common() if rails.must_move() else None
    except BaseException:
        endpoint.close()
        raise
    if common is None:
        return endpoint
    endpoint.close()
    return open_device(common, settings)


def _alternatives(
    placement: Placement, own: Mapping[str, Any], free: bool, settings: Mapping[str, Setting]
) -> list[dict[str, Any]]:
    """The devices that a rank on `own` could move to. It is `free` if it named no device."""
    if own["wire"] != "udp":
        devices = candidate_devices(settings)
        return [each for each in devices if free and name_and_port(each) != name_and_port(own)]
    return [
        each
        for each in udp_devices(placement, settings)
        if (free or each["name"] == own["name"])
        and each["address"] != own["address"]
        and not ip_address(plain_ip(each["address"])).is_loopback
    ]


def _probe_target(rank: int, hosts: Sequence[str]) -> int:
    """The next rank on another host, since the NICs of one host may reach each other internally."""
    following = [(rank + step) % len(hosts) for step in range(1, len(hosts))]
    return next((other for other in following if hosts[other] != hosts[rank]), following[0])


def _needs_spare(endpoint: Endpoint, handle: str) -> bool:
    """A spare may join two ranks on different rails, but few spares could not join them all."""
    engine = _native.handle_engine(bytes.fromhex(handle))
    return any(peer["on_spare"] for peer in endpoint.stats()["peers"] if peer["engine"] == engine)


class _Rails:
    """One rank's probes. Its public methods are collective: every rank must call them."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        endpoint: Endpoint,
        free: bool,
        settings: Mapping[str, Setting],
    ) -> None:
        self._rendezvous = rendezvous
        self._endpoint = endpoint
        self._settings = settings
        own = endpoint._native.device
        self._devices = [own]
        if len(endpoint.devices) == 1:
            self._devices += _alternatives(rendezvous.placement, own, free, settings)
        connect_timeout = _native.settings(to_overrides(settings))["connect_timeout"]  # 0 is none.
        self._timeout = min(_PROBE_SECONDS, _PROBE_SHARE * connect_timeout) or _PROBE_SECONDS
        self._failure = ""  # which probe failed, for the warning

    def must_move(self) -> bool:
        """Whether some rank cannot reach another, and some rank has a device to move to."""
        all_gather = self._rendezvous.all_gather_json
        with closing(self._endpoint._native.listen(0)) as listener:
            own = (listener.handle.hex(), self._endpoint.device, len(self._devices), host_id())
            handles, names, counts, hosts = zip(*all_gather(own), strict=True)
            if len(counts) == 1 or max(counts) == 1:
                return False
            handle = handles[_probe_target(self._rendezvous.rank, hosts)]
            reached = all_gather(self._first_to_reach([self._endpoint], handle) is not None)
        if all(reached):
            return False
        source = reached.index(False)
        target = _probe_target(source, hosts)
        self._failure = (
            f"rank {source} on {names[source]} cannot reach rank {target} on {names[target]}"
        )
        return True

    def find_common(self) -> Mapping[str, Any] | None:
        """This rank's device on a rail that every rank has, if there is one."""
        is_root = self._rendezvous.rank == 0
        settings = {name.lower(): value for name, value in self._settings.items()}
        settings["failover"] = False
        if self._endpoint.wire == "udp":  # Each of its paths would take a port and an open file.
            settings["paths"] = 1
        with ExitStack() as stack:
            endpoints = [self._endpoint]
            for device in self._devices[1:]:
                try:
                    opened = open_device(device, settings)
                except DeviceError:  # An alternative that does not open is no reason to fail.
                    continue
                endpoints.append(stack.enter_context(opened))
            offers = [
                (
                    stack.enter_context(closing(each._native.listen(0))).handle.hex(),
                    each._native.device,
                )
                for each in (endpoints if is_root else ())
            ]
            for handle, target in self._rendezvous.all_gather_json(offers)[0]:
                found = self._endpoint_towards(endpoints, handle, target["address"])
                if all(self._rendezvous.all_gather_json(found is not None)):
                    assert found is not None
                    if is_root:
                        self._warn(target)
                    return found._native.device
        return None

    def _endpoint_towards(
        self, endpoints: Sequence[Endpoint], handle: str, address: str
    ) -> Endpoint | None:
        """The endpoint that reaches rank 0's listener at `address`. Similar addresses go first."""

        def similarity(endpoint: Endpoint) -> int:
            return common_prefix_bits(endpoint._native.device["address"], address)

        likeliest = sorted(endpoints, key=similarity, reverse=True)
        # Within rank 0's host any interface may seem to reach any other.
        if likeliest[0]._native.device["address"] == address:
            del likeliest[1:]
        return self._first_to_reach(likeliest, handle)

    def _first_to_reach(self, endpoints: Sequence[Endpoint], handle: str) -> Endpoint | None:
        """Connects from all the endpoints at once, and returns the first that succeeds."""
        deadline = Deadline(self._timeout)
        with ExitStack() as stack:
            probes = {}
            for endpoint in endpoints:
                try:
                    flow = endpoint._native.connect(bytes.fromhex(handle), 0)
                except (PeerError, UsageError):  # It has another wire or address family.
                    continue
                probes[endpoint] = stack.enter_context(closing(flow))
            while probes:
                expired = not deadline.left()
                for endpoint, flow in list(probes.items()):
                    try:
                        flow.wait_open(0)
                    except WaitTimeoutError:
                        continue
                    except PeerError:
                        del probes[endpoint]
                    else:
                        if not _needs_spare(endpoint, handle):
                            return endpoint
                if expired:
                    break
                time.sleep(_POLL_SECONDS)
        return None

    def _warn(self, device: Mapping[str, Any]) -> None:
        if len(candidate_devices(self._settings)) > 1:
            _native.warn(
                f"{self._failure}, so all ranks of this communicator share the rail of rank 0's "
                f"{device['name']}. To use every NIC, route between the rails, or make a "
                "communicator for each; `uccl-bench doctor` shows which NICs reach which"
            )
        else:
            _native.warn(
                f"{self._failure}, so the ranks use the network of rank 0's {device['address']} on "
                f"{device['name']}. Name it in UCCL_PY_IFNAME or UCCL_PY_ADDR_RANGE to start sooner"
            )
