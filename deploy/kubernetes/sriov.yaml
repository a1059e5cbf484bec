# A pod with an RDMA device of its own, which checks it. This needs Multus, the SR-IOV device plugin
# and CNI, rdma-cni, whereabouts, and `rdma system set netns exclusive` on each node.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: roce
  annotations:
    k8s.v1.cni.cncf.io/resourceName: nvidia.com/roce
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "name": "roce",
      "plugins": [
        {"type": "sriov", "ipam": {"type": "whereabouts", "range": "192.168.100.0/24"}},
        {"type": "rdma"}
      ]
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: uccl-py-doctor
  annotations:
    k8s.v1.cni.cncf.io/networks: roce
spec:
  restartPolicy: Never
  containers:
    - name: doctor
      image: registry.example.com/uccl-py:0.2.0
      command: [uccl-bench, doctor]
      securityContext:
        capabilities:
          add: [IPC_LOCK]
      resources:
        limits:
          nvidia.com/roce: 1
