version: 1
rate: 400 Gbit/s
uplink: 1600G
local_rate: 300 GB/s
nics: 8
latency: 6 us
racks:
  - name: row 1
    hosts: gpu[01-03,07]
  - name: row 2
    hosts: [gpu10, GPU11.example.com, 10.1.0.12]
    uplink: 800 Gbps
  - hosts: pod[1-2]-node[1-2]
