version: 1
description: An all-to-all among 256 hosts, with 4 KiB for each peer.
topology:
  hosts: 256
  leaves: 8
  spines: 32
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
