# DeepSeek-V3 on six nodes of eight Hopper GPUs: prefill on two, decode on four, with DP attention and DeepEP.
#
# THIS HAS NEVER RUN. It passes `baton render` and the API server, and no more is known. Its sizes are
# untuned. docs/guides/multi-node.md says what the nodes need.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: deepseek-v3-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
---
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: deepseek-v3
spec:
  model: deepseek-ai/DeepSeek-V3  # its weights are FP8, and stay so on the GPUs
  servedModelName: deepseek-v3
  cache: {claimName: deepseek-v3-cache}  # or each pod fetches all the weights, whenever it is replaced
  engine:
    contextLength: 32768
    moeA2aBackend: deepep  # and so each rank has its own share of the experts
    transferProtocol: rdma
  podTemplate:
    spec:
      nodeSelector:
        example.com/fabric: infiniband  # your own label for the nodes of one fabric
      containers:
        - name: worker
          resources:
            requests: {cpu: 64, memory: 512Gi}  # /dev/shm counts in it
            limits:
              rdma/shared_ib: 1  # the name under which your RDMA device plugin offers all of a node's cards
  prefill:
    replicas: 1
    nodes: 2
    gpus: 8
    engine:
      attnDpSize: 16  # tpSize is all 16 GPUs, so each is an attention DP rank
      chunkedPrefillSize: 1024  # for each DP rank
  decode:
    replicas: 1
    nodes: 4
    gpus: 8
    engine:
      attnDpSize: 32
      maxRunningRequests: 64  # for each DP rank, and within what DeepEP's low-latency mode sends at once
      epNumRedundantExperts: 32  # one for each rank, beside its 8 of the 256
  rollout:
    startupTimeout: 3h  # the first start downloads the weights
    schedulingTimeout: 10m
