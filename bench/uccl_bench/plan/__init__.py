"""What `uccl-bench plan` does."""
