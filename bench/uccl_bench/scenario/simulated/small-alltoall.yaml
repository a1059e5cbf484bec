version: 1
description: An all-to-all among 64 hosts, with 16 KiB for each peer.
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
  pattern: alltoall
  algorithm: direct
  size: 1 MiB
  warm_ups: 1
  start_together: true
