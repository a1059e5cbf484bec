version: 1
description: 127 hosts send to host 0 at once.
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
  pattern: incast
  size: 2 MB
