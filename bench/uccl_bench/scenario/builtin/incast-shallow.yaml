version: 1
description: An incast through switch ports of half the usual depth.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 64 KiB
workload:
  pattern: incast
  size: 4 MiB
