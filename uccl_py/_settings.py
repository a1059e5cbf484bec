"""Checks the API's arguments: settings as keywords, the choice of a device, and timeouts."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from uccl_py._errors import DeviceError, SettingError, UsageError

Setting = str | int | float | bool | None
# One device, several to stripe over, "all", or None to leave the choice open.
DeviceChoice = str | int | Sequence[str | int] | None


def to_overrides(settings: Mapping[str, Setting]) -> list[str]:
    """The "NAME=value" strings for these keywords. None leaves a setting to the environment."""
    overrides = []
    for name, value in settings.items():
        if value is None:
            continue
        if not isinstance(value, str | Real) or "\0" in str(value):
            raise SettingError(f"{name}={value!r} is not a setting: give text or a number")
        # Numbers are written without an exponent, and whole ones without a point.
        text = value if isinstance(value, str) else f"{float(value):.9f}".rstrip("0").rstrip(".")
        overrides.append(f"{name.upper()}={text}")
    return overrides


def device_index(devices: Sequence[Mapping[str, Any]], wanted: str | int) -> int:
    """Finds a device by position, by name, or as "name:port"."""
    for index, device in enumerate(devices):
        if wanted in (index, device["name"], f"{device['name']}:{device['port']}"):
            return index
    names = ", ".join(device["name"] for device in devices)
    raise DeviceError(
        f"there is no device {wanted!r} on the {devices[0]['wire']} wire; with the present "
        f"settings (see UCCL_PY_HCA and UCCL_PY_IFNAME) the choices are: {names}"
    )


def device_indexes(devices: Sequence[Mapping[str, Any]], wanted: DeviceChoice) -> list[int]:
    """The positions of the chosen devices. Text may name several, with commas between them."""
    if wanted == "all":  # An alias, such as eth0:1, is no further NIC.
        nics = [(each["interface"] or each["name"], each["port"]) for each in devices]
        return [index for index, nic in enumerate(nics) if nic not in nics[:index]]
    if isinstance(wanted, str):
        wanted = [name.strip() for name in wanted.split(",")]
    if not isinstance(wanted, Sequence):
        wanted = [0 if wanted is None else wanted]
    if not wanted:
        raise UsageError("the list of devices is empty; name one, or leave `device` out")
    return [device_index(devices, each) for each in wanted]


def check_timeout(timeout: float | None) -> None:
    """Refuses a bad timeout, so that a call can do so before it starts anything."""
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise UsageError(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}")
