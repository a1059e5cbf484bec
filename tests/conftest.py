"""Keeps every test on loopback, and away from the settings and launcher of whoever runs it."""

import os
import signal

_FOREIGN = ("NCCL_", "OMPI_COMM_", "PMI_", "MPI_LOCAL", "SLURM_", "TORCHELASTIC_", "MASTER_")
_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

for _name in list(os.environ):
    if _name.startswith(_FOREIGN) or _name in _RANKS:
        del os.environ[_name]
os.environ["UCCL_PY_IFNAME"] = "lo"

# A shell starts background jobs with Ctrl-C ignored, which the tests' commands would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
