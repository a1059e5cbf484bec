version: 1
description: Every host sends an equal part to every other.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: alltoall
  size: 16 MiB
