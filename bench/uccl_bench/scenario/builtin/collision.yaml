version: 1
description: Two senders hash onto one spine while the others sit idle.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
  collide: true
workload:
  pattern: pairs
  pairs: [[0, 1], [2, 3]]
  size: 16 MiB
