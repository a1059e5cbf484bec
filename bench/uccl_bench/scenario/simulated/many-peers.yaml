version: 1
description: A small message from each of 1,055 peers, which is more than the pool has pipes.
topology:
  hosts: 1056
  leaves: 33
  spines: 32
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 32 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
workload:
  pattern: incast
  size: 64 KiB
  warm_ups: 1
  start_together: true
