version: 1
description: A ring AllReduce on a lossless 400G fabric.
topology:
  hosts: 128
  leaves: 32
  spines: 4
  pods: 8
  cores: 16
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 32 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
workload:
  pattern: all_reduce
  size: 256 MiB
  shuffle: true
