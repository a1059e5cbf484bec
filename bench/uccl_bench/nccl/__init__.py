"""Commands and tools that deal with NCCL and its network plugins."""
