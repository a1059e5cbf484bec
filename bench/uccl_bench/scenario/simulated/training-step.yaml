version: 1
description: 3 nodes of 8 GPUs, one NIC each, send 6.7 GB per node in a ring on each rail.
topology:
  hosts: 24
  leaves: 3
  spines: 8
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 32 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
workload:
  pattern: all_reduce
  size: 628125 kB  # a rank sends 4/3 of this
  groups: 8
