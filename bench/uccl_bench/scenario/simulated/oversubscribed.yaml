version: 1
description: A permutation with a quarter of the links between the pods.
topology:
  hosts: 128
  leaves: 32
  spines: 4
  pods: 8
  cores: 4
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
