# A gated model on nodes with RDMA, scaled by load within 8 GPUs. docs/guides/networking.md says what the nodes
# need. Accept the model's licence on Hugging Face, and then:
#
#   kubectl create secret generic llama-rdma --from-literal=hf-token=... --from-literal=api-key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llama-rdma-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama-rdma
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  servedModelName: llama
  hfTokenSecretRef: {name: llama-rdma, key: hf-token}
  apiKeySecretRef: {name: llama-rdma, key: api-key}
  cache: {claimName: llama-rdma-cache}
  engine:
    contextLength: 32768
    transferProtocol: rdma  # a pod without a device fails, instead of falling back to TCP
  podTemplate:
    spec:
      nodeSelector:
        example.com/fabric: infiniband  # your own label for the nodes of one fabric
      containers:
        - name: worker
          resources:
            requests: {cpu: 4, memory: 32Gi}
            limits:
              rdma/shared_ib: 1  # the name under which your RDMA device plugin offers its cards
  prefill: {minReplicas: 1, maxReplicas: 4, gpus: 1}
  decode: {minReplicas: 2, maxReplicas: 6, gpus: 1}
  autoscaling: {ttft: 500ms, tpot: 50ms, maxGpus: 8}
