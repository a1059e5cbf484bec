"""Where the NCCL plugin is."""

from importlib.util import find_spec
from pathlib import Path

from uccl_py._errors import Error

_FILE_NAME = "libnccl-net-ucclpy.so"


def plugin_path() -> str:
    """Return the absolute path of the NCCL net plugin, a value for `NCCL_NET_PLUGIN`."""
    # Beside the extension, not this file: in the root of a clone, this is the unbuilt source.
    extension = find_spec("uccl_py._native")
    assert extension is not None
    path = Path(extension.origin or "").absolute().with_name(_FILE_NAME)
    if not path.is_file():
        raise Error(f"the NCCL plugin {path} is missing; reinstall uccl-py")
    return str(path)
