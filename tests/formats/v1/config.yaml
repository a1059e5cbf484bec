# A site's settings.
version: 1
wire: direct
hca: [mlx5_0, "mlx5_1:1"]
gid_index: 3
roce_version: 2
addr_family: AF_INET
addr_range: 10.1.0.0/16
ifname: ^docker,lo
socket_family: AF_INET6
tc: 0x68
Control-TC: 192
sl: 4
mtu: 2048
link_rate: 200G
paths: 16
send_qps: 8
chunk_bytes: 32 KiB
qps_per_peer: 8
qps_total: 512
qp_timeout: 50 ms
ack_timeout: 18
retry_count: 5
pci_relaxed_ordering: 1
UCCL_PY_PEER_TIMEOUT: 2 min
connect_timeout: 45
credit: off
window: off
stagger: off
watch: off
watch_dir: /run/uccl-py
watch_group: operators
stall_time: 1.5 s
dump_dir: /var/log/uccl-py
gpu_direct: off
keep_registered: 2048
topology: topology.yaml
tuner_policy: tuner.policy
log: info
