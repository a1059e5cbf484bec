version: 1
description: A small, urgent AllReduce begins during a large one.
topology:
  hosts: 8
  leaves: 2
  spines: 4
  rate: 100 Gbit/s
  mtu: 4200
  delay: 1 us
  buffer: 890 kB
  ecn: nvidia
  wire: ud
workload:
  pattern: all_reduce
  size: 64 MiB
  urgent: {size: 8 MiB, at: 1 ms}
