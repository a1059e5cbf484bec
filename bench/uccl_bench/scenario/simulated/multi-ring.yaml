version: 1
description: One AllReduce over four rings.
topology:
  hosts: 32
  leaves: 4
  spines: 8
  rate: 100 Gbit/s
  mtu: 4200
  delay: 1 us
  buffer: 890 kB
  ecn: nvidia
  wire: ud
workload:
  pattern: all_reduce
  size: 16 MiB
  algorithm: multi-ring
