"""Reads what people write: quantities with units, and YAML configs, scenarios and topologies.

uccl_py, uccl_scheduler and uccl_bench share this package, and it imports none of them. It is not
part of the API for users.
"""
