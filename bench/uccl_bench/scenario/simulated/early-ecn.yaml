version: 1
description: The second round of a permutation, in which DCQCN still remembers the first.
topology:
  hosts: 128
  leaves: 32
  spines: 4
  pods: 8
  cores: 16
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 64 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
workload:
  pattern: permutation
  size: 32 MiB
  placement: random
  warm_ups: 1
  start_together: true
