"""Key-value stores in a folder, for `Communicator.from_store` without PyTorch."""

import time
from urllib.parse import quote

from support.ranks import TIMEOUT


class FolderStore:
    """Has only what `from_store` asks for. `get` gives up after `limit` seconds."""

    def __init__(self, folder, limit=TIMEOUT):
        self._folder, self._limit = folder, limit

    def _path(self, key):
        return self._folder / quote(key, safe="")

    def set(self, key, value):
        draft = self._folder / f".{time.monotonic_ns()}"
        draft.write_bytes(value)
        draft.replace(self._path(key))

    def get(self, key):
        deadline = time.monotonic() + self._limit
        while not self._path(key).exists():
            if time.monotonic() > deadline:
                raise TimeoutError("the store's own limit")
            time.sleep(0.002)
        return self._path(key).read_bytes()


class TorchLikeStore(FolderStore):
    """Also has the parts of a TCPStore that the rendezvous uses."""

    host, port = "127.0.0.1", 29500

    def check(self, keys):
        return all(self._path(key).exists() for key in keys)
