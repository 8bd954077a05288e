"""Specs on which `baton render` and the API server must agree."""

MODEL = {"model": "a/b"}

ACCEPTED = [
    MODEL,
    {"model": "pvc://models/llama/v1", "cache": {"claimName": "models"}},
    {"model": "/models/llama", "rollout": {"drainTimeout": "1h30m", "startupTimeout": "0.5h"}},
    MODEL | {"engine": {"dtype": "float16"}, "decode": {"engine": {"dtype": "float16", "pageSize": 32}}},
    MODEL | {"prefill": {"engine": {"dtype": "auto"}}},
    MODEL | {"prefill": {"replicas": 0}, "decode": {"engine": {"dtype": "float16"}}},
    MODEL
    | {
        "engine": {"disaggregate": "always"},
        "prefill": {"replicas": 0},
        "decode": {"engine": {"disaggregate": "auto"}},
    },
    MODEL | {"decode": {"resources": {"requests": {"cpu": 0.5, "memory": "1Gi"}, "limits": {"cpu": 2}}}},
]

# Each with the field that its error must name.
REFUSED = [
    ({"modelRevision": "main"}, "spec.model"),
    ({"model": "s3://bucket/llama"}, "spec.model"),
    ({"model": "pvc:///llama"}, "spec.model"),
    (MODEL | {"decode": {"replicas": -1}}, "spec.decode.replicas"),
    (MODEL | {"decode": {"gpus": 2}}, "spec.decode.gpus"),
    (MODEL | {"decode": {"minReplicas": 1}}, "spec.decode.minReplicas"),
    (MODEL | {"engine": {"contextLenght": 1024}}, "spec.engine.contextLenght"),
    (MODEL | {"engine": {"memFractionStatic": 0}}, "spec.engine.memFractionStatic"),
    (MODEL | {"rollout": {"drainTimeout": "ten minutes"}}, "spec.rollout.drainTimeout"),
    (MODEL | {"apiKeySecretRef": {"name": "keys"}}, "spec.apiKeySecretRef.key"),
    (MODEL | {"prefill": {"engine": {"dtype": "float16"}}}, "spec.decode.engine.dtype"),
    (
        MODEL | {"engine": {"chatTemplate": "a"}, "decode": {"engine": {"chatTemplate": "b"}}},
        "spec.decode.engine.chatTemplate",
    ),
    (MODEL | {"decode": {"engine": {"transferProtocol": "tcp"}}}, "spec.decode.engine.transferProtocol"),
    (MODEL | {"engine": {"disaggregate": "always"}, "prefill": {"replicas": 0}}, "spec.prefill.replicas"),
    (MODEL | {"engine": {"transferBackend": "local"}}, "spec.engine.transferBackend"),
]
