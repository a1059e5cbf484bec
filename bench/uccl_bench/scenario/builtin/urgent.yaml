version: 1
description: A small, urgent AllReduce begins during a large one.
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
  urgent: {size: 2 MiB, at: 200 ms}
