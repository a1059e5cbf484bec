version: 1
description: One AllReduce over two binary trees.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: all_reduce
  size: 4 MiB
  algorithm: tree
