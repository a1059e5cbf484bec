"""Emulates NCCL's proxy threads and a GPU, to call any net plugin as NCCL does, and check it."""
