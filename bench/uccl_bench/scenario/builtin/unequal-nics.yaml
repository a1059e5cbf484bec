version: 1
description: A permutation striped over a fast NIC and a slow one.
topology:
  hosts: 4
  leaves: 2
  spines: 4
  rate: 25 Mbit/s
  mtu: 9000
  buffer: 128 KiB
  nics: [25 Mbit/s, 10 Mbit/s]
workload:
  pattern: permutation
  size: 8 MiB
