version: 1
description: An incast into four processes that share the link of host 0.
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
  receivers: 4
