version: 1
name: flap
description: An urgent AllReduce beside a large one, on a lossy fabric whose spine flaps.
topology:
  hosts: 4
  leaves: 2
  spines: 3
  rate: 100 Mbit/s
  mtu: 4200
  buffer: 96 KiB
  collide: false
workload:
  pattern: allreduce
  size: 1 MiB
  algorithm: ring
  racks: true
  urgent: {size: 64K, at: 20 ms}
faults:
  - {kind: loss, spine: all, share: 0.1%}
  - {kind: slow, spine: 2, speed: 1/4}
  - {kind: blackhole, spine: 1, at: 30 ms, until: 0.06}
