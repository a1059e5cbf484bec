"""What runs of a scenario gave, as a table, JSON and a report, whatever ran them."""
