version: 1
description: Two senders hash onto one spine while the others sit idle.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 100 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 32 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
  collide: true
workload:
  pattern: pairs
  pairs: [[0, 1], [2, 3]]
  size: 64 MiB
