version: 1
description: An incast into host 0, and a flow that only shares its links between switches.
topology:
  hosts: 32
  leaves: 2
  spines: 16
  rate: 400 Gbit/s
  mtu: 4200
  delay: 1 us
  ecn: nvidia
  pfc: {buffer: 32 MB, share: 1/8}
  wire: direct
  host_delay: 5 us
workload:
  pattern: incast
  size: 16 MiB
  victim: [1, 2]
