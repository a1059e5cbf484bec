"""Running the programs of nccl-tests, and learning from what they print."""
