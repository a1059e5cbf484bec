# Trains on two nodes of eight GPUs, with NCCL sending through uccl-py. Set the image first.
apiVersion: v1
kind: Service
metadata:
  name: uccl-py-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: uccl-py-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: uccl-py-train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      subdomain: uccl-py-train
      # RoCE's addresses belong to the node's interfaces. For a pod with its own, see sriov.yaml.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: train
          image: registry.example.com/uccl-py:0.2.0
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=uccl-py-train-0.uccl-py-train
            - --master-port=29500
            - /opt/uccl-py-examples/torch_ddp.py
            - --backend=nccl
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: UCCL_PY_JOB_ID  # Kubernetes gives a pod no name for its job
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: NCCL_DEBUG
              value: WARN
          securityContext:
            capabilities:
              add: [IPC_LOCK]  # lifts the memlock limit, but only for root
          resources:
            limits:
              nvidia.com/gpu: 8
              rdma/hca: 1
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
