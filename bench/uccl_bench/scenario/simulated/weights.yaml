version: 1
description: 16 trainers, an eighth of the hosts, update 112 workers.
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
  pattern: weights
  size: 64 MiB
  tensors: 300
