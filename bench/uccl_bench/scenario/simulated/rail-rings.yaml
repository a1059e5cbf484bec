version: 1
description: 8 nodes of 8 NICs, two nodes to a leaf, with a ring AllReduce on each rail.
topology:
  hosts: 64
  leaves: 4
  spines: 16
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 32 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
workload:
  pattern: all_reduce
  size: 32 MiB
  placement: rails
  groups: 8
  warm_ups: 1
  start_together: true
