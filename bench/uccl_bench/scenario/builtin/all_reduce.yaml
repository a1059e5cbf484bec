version: 1
description: Every host takes part in one AllReduce.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: all_reduce
  size: 16 MiB
