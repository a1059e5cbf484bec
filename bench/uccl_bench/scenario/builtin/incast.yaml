version: 1
description: Every host sends to host 0 at once.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: incast
  size: 4 MiB
