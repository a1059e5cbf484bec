version: 1
description: A ring AllReduce in rack order, which leaves little to spray.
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
workload:
  pattern: all_reduce
  size: 64 MiB
  placement: racks
  warm_ups: 1
  start_together: true
