version: 1
description: A permutation in which a link dies, and the switches go on using it.
topology:
  hosts: 128
  leaves: 32
  spines: 4
  pods: 8
  cores: 16
  rate: 100 Gbit/s
  mtu: 4200
  delay: 1 us
  buffer: 890 kB
  ecn: nvidia
  wire: ud
workload:
  pattern: permutation
  size: 2 MB
  shuffle: true
faults:
  - kind: blackhole
    spine: 0
    core: 0
    at: 80 us
