"""Reads what people write: quantities with units, YAML files, and Slurm's topologies and hosts.

uccl_py, uccl_scheduler and uccl_bench share this package, and it imports none of them. It is not
part of the API for users.
"""
