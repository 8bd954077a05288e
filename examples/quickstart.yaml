# A small model on the CPU, with every prompt computed by one worker and continued by another.
#
#   baton serve examples/quickstart.yaml
#   kubectl apply -f examples/quickstart.yaml
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: quickstart
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  engine:
    disaggregate: always
    maxTotalTokens: 16384
  prefill:
    replicas: 1
    gpus: 0
  decode:
    replicas: 1
    gpus: 0
