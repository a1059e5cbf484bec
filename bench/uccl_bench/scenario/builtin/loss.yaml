version: 1
description: A permutation in which the spines drop one packet in a hundred.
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
  - kind: loss
    spine: all
    share: 1%
