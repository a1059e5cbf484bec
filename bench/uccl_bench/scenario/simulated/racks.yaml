version: 1
description: One AllReduce, planned by rack, on a fabric that is oversubscribed 4:1.
topology:
  hosts: 32
  leaves: 4
  spines: 2
  rate: 100 Gbit/s
  mtu: 4200
  delay: 1 us
  buffer: 890 kB
  ecn: nvidia
  wire: ud
workload:
  pattern: all_reduce
  size: 16 MiB
  racks: true
