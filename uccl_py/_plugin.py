"""Where the NCCL plugins are."""

from pathlib import Path

from uccl_py import _native
from uccl_py._errors import Error


def plugin_path() -> str:
    """Returns the absolute path of the NCCL net plugin, a value for `NCCL_NET_PLUGIN`."""
    return _library("libnccl-net-ucclpy.so")


def tuner_path() -> str:
    """Returns the absolute path of the NCCL tuner, a value for `NCCL_TUNER_PLUGIN`."""
    return _library("libnccl-tuner-ucclpy.so")


def _library(name: str) -> str:
    # Look beside the extension, because in the root of a clone this file is the unbuilt source.
    path = Path(_native.__file__).absolute().with_name(name)
    if not path.is_file():
        raise Error(f"the NCCL plugin {path} is missing; reinstall uccl-py")
    return str(path)
