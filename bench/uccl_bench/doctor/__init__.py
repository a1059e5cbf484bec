"""`uccl-bench doctor`: what would stop or slow a job, and how to mend it."""
