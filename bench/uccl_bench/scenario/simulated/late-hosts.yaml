version: 1
description: A permutation among hosts that react up to 200 us late.
topology:
  hosts: 32
  leaves: 8
  spines: 4
  pods: 2
  cores: 16
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 32 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
  host_jitter: 200 us
workload:
  pattern: permutation
  size: 32 MiB
  placement: random
  warm_ups: 1
  start_together: true
