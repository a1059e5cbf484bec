"""Drives any NCCL net plugin as NCCL does, without a GPU."""
