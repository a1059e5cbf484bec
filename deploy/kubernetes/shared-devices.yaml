# Has k8s-rdma-shared-dev-plugin offer each node's NVIDIA NICs as the resource rdma/hca.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rdma-devices
  namespace: kube-system
data:
  config.json: |
    {
      "periodicUpdateInterval": 300,
      "configList": [
        {"resourceName": "hca", "rdmaHcaMax": 64, "selectors": {"vendors": ["15b3"]}}
      ]
    }
