version: 1
description: One flow shares a link between switches with another job's flow on stock NCCL.
topology:
  hosts: 4
  leaves: 2
  spines: 1
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 32 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
workload:
  pattern: pairs
  pairs: [[0, 1]]
  size: 512 MiB
  warm_ups: 1
  start_together: true
jobs:
  - transport: nccl-1qp
    workload: {pattern: pairs, pairs: [[2, 3]], size: 512 MiB}
