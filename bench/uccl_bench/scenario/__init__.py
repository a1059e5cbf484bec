"""Scenarios: a fabric, a workload and timed faults, whatever then runs them."""
