version: 1
description: A permutation with one spine at quarter speed.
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
  - kind: slow
    spine: 0
    speed: 25%
