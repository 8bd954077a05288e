# No workers while nobody asks. The routers stay, list the model, and hold the first request until a worker
# has loaded, so give clients a timeout that is longer than that takes.
#
#   baton serve examples/scale-to-zero.yaml
#   kubectl apply -f examples/scale-to-zero.yaml
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: scale-to-zero
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # Without a cache, each start from zero downloads the model again:
  # cache: {claimName: models}
  engine:
    maxTotalTokens: 16384
  prefill: {minReplicas: 0, maxReplicas: 1, gpus: 0}
  decode: {minReplicas: 0, maxReplicas: 2, gpus: 0}
  autoscaling:
    scaleDownDelay: 2m
  rollout:
    startupTimeout: 10m  # also how long a request is held
