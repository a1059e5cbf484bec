version: 1
description: Two trainers, with half of each of 300 tensors, update six workers.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 200 Mbit/s
  mtu: 9000
  buffer: 128 KiB
workload:
  pattern: weights
  size: 24 MiB
  trainers: 2
  tensors: 300
