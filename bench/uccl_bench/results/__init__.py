"""The results of a scenario, from the lab or the simulator, as a table, JSON and a report."""
