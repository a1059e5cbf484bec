version: 1
description: Host 0 sends one array to all the others.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: broadcast
  size: 64 MiB
