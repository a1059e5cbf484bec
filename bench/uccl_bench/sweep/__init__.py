"""Sweeps over message sizes in the manner of nccl-tests, on any ranks."""
