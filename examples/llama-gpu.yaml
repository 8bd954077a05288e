# A gated model on three GPUs, behind an API key. First:
#
#   kubectl create secret generic llama --from-literal=hf-token=... --from-literal=api-key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llama-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  servedModelName: llama
  hfTokenSecretRef: {name: llama, key: hf-token}
  apiKeySecretRef: {name: llama, key: api-key}
  cache: {claimName: llama-cache}
  engine:
    contextLength: 32768
  prefill:
    replicas: 1
    gpus: 1
    resources:
      requests: {cpu: 4, memory: 32Gi}
  decode:
    replicas: 2
    gpus: 1
    resources:
      requests: {cpu: 4, memory: 32Gi}
