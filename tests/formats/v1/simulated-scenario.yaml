version: 1
name: incast with a victim
description: An incast on three tiers, with a flow beside it.
topology:
  hosts: 8
  leaves: 4
  spines: 2
  pods: 2
  cores: 4
  rate: 50 GB/s
  mtu: 4200
  delay: 2 us
  ecn: {min: 150 kB, max: 1.5 MB, probability: 20%}
  pfc: {buffer: 16 MB, share: 1/4}
  wire: direct
  control_class: true
  host_delay: 5 us
  host_jitter: 1 us
workload:
  pattern: incast
  size: 256 KiB
  receivers: 2
  victim: [5, 6]
faults:
  - {kind: slow, spine: 0, leaf: 2, direction: up, speed: 50%}
  - {kind: loss, spine: 1, core: all, share: 0.0001}
  - {kind: pause, spine: 2, at: 10 us, until: 20 us}
