version: 1
description: A permutation during which one spine silently stops forwarding.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: permutation
  size: 16 MiB
faults:
  - kind: blackhole
    spine: 0
    at: 200 ms
