version: 1
description: Every host sends to one host on the other leaf.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: permutation
  size: 64 MiB  # long enough that one 200 ms timeout does not decide TCP's figure
