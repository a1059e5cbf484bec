"""Whether the plugin would help a job on a cluster, by simulation."""
