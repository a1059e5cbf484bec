version: 1
description: One AllReduce, planned by rack, on a fabric that is oversubscribed 4:1.
topology:
  hosts: 8
  leaves: 2
  spines: 1
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: all_reduce
  size: 8 MiB
  racks: true
