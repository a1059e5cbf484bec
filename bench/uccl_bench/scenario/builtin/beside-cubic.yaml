version: 1
description: One flow shares a spine, and its buffer of 1 MiB, with one flow of TCP CUBIC.
topology:
  hosts: 4
  leaves: 2
  spines: 1
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 1 MiB
workload:
  pattern: pairs
  pairs: [[0, 1]]
  size: 64 MiB
jobs:
  - transport: tcp-cubic
    workload: {pattern: pairs, pairs: [[2, 3]], size: 64 MiB}
