# Both roles follow the load, within 32 GPUs. docs/guides/autoscaling.md explains the targets.
#
#   baton simulate examples/autoscaling.yaml --trace ramp --plot ramp.png
#   kubectl apply -f examples/autoscaling.yaml
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: autoscaling
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  hfTokenSecretRef: {name: hf, key: token}
  prefill: {minReplicas: 1, maxReplicas: 20}
  decode: {minReplicas: 1, maxReplicas: 12}
  autoscaling:
    ttft: 1s
    tpot: 25ms
    maxGpus: 32
