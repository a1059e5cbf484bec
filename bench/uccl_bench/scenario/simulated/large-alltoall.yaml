version: 1
description: An all-to-all among 32 hosts, with 1 MiB for each peer.
topology:
  hosts: 32
  leaves: 8
  spines: 4
  pods: 2
  cores: 16
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 64 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
workload:
  pattern: alltoall
  algorithm: direct
  size: 32 MiB
  warm_ups: 1
  start_together: true
