"""The private parts of uccl_py that uccl-bench needs. Its other modules import them from here."""

from uccl_py._bootstrap.launchers import detect as detect_job
from uccl_py._bootstrap.rendezvous import meet as socket_rendezvous
from uccl_py._native import nccl_variable, settings, settings_table

__all__ = ["detect_job", "nccl_variable", "settings", "settings_table", "socket_rendezvous"]
