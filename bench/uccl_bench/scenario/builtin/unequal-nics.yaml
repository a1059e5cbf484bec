version: 1
description: A permutation striped over a fast NIC and a slow one.
topology:
  hosts: 4
  leaves: 2
  spines: 4
  rate: 100 Mbit/s
  mtu: 9000
  buffer: 128 KiB
  nics: [100 Mbit/s, 40 Mbit/s]
workload:
  pattern: permutation
  size: 32 MiB
