version: 1
description: A permutation in which each host stripes over two NICs.
topology:
  hosts: 4
  leaves: 2
  spines: 4
  rate: 25 Mbit/s
  mtu: 9000
  buffer: 128 KiB
  nics: 2
workload:
  pattern: permutation
  size: 8 MiB
