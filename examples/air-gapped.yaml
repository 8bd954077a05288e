# A model on a volume, for a cluster with no way out. No pod downloads anything: routers get the
# tokenizer from the workers. Install the chart with images from your own registry, fetch the model
# where there is a network, and copy its folder to the claim `models`, readable by UID or group 65532:
#
#   hf download ibm-granite/granite-3.1-1b-a400m-instruct --local-dir granite/v1
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: air-gapped
spec:
  # Put new weights in a new folder and change this path. Files changed in place start no rollout.
  model: pvc://models/granite/v1
  servedModelName: granite
  image: registry.example.com/baton/runtime:0.1.0
  prefill: {replicas: 1, gpus: 1}
  decode: {replicas: 1, gpus: 1}
