version: 1
description: An AllReduce during which a NIC is cut for a second, and a slower spare takes over.
topology:
  hosts: 4
  leaves: 2
  spines: 4
  rate: 100 Mbit/s
  mtu: 9000
  buffer: 128 KiB
  nics: [100 Mbit/s, 50 Mbit/s]
  stripe: false
workload:
  pattern: all_reduce
  size: 32 MiB
faults:
  - kind: cut
    hosts: [1]
    nic: 0
    at: 500 ms
    until: 1500 ms
