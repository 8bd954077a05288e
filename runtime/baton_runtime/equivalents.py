"""The flags, fields and values of vLLM and SGLang, and what to use for each in Baton.

They are not aliases, since several mean something slightly different.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple, get_args

from baton_runtime.options import EngineOptions, flag_of


class Setting(NamedTuple):
    flag: str | None  # of `baton serve`
    field: str  # under `spec`


# What the advice below names in braces.
SETTINGS = {
    **{
        name: Setting(flag_of(name), f"engine.{one.alias}")
        for name, one in EngineOptions.model_fields.items()
    },
    "model": Setting("--model", "model"),
    "model_revision": Setting("--model-revision", "modelRevision"),
    "served_model_name": Setting("--served-model-name", "servedModelName"),
    "api_key": Setting("--api-key", "apiKeySecretRef"),
    "adapters": Setting("--lora", "adapters"),
    "prefill": Setting("--prefill", "prefill.replicas"),
    "decode": Setting("--decode", "decode.replicas"),
    "image_hosts": Setting("--allowed-image-host", "router.allowedImageHosts"),
    "origins": Setting("--allowed-origin", "router.allowedOrigins"),
    "nodes": Setting(None, "decode.nodes"),
    "cache": Setting(None, "cache.claimName"),
    "hf_token": Setting(None, "hfTokenSecretRef"),
    "pod_template": Setting(None, "podTemplate"),
    "engine": Setting(None, "engine"),
}

# The other servers' names, as their flags spell them, and the advice for each.
_NAMES = {
    # The model
    "model-path model-name model-id model-url model-uri storage-uri": "use {model}",
    "revision code-revision tokenizer-revision": "use {model_revision}",
    "served-model-name": "use {served_model_name}",
    "api-key": "use {api_key}",
    "hf-token": "set $HF_TOKEN, or use {hf_token}",
    "download-dir": "set $HF_HOME, or use {cache}",
    "tokenizer tokenizer-path tokenizer-mode": "put the tokenizer's files beside the weights",
    "hf-overrides json-model-override-args rope-scaling": "serve a copy of the model with that config.json",
    "generation-config override-generation-config sampling-defaults": "leave it out: the model's "
    "generation_config.json sets the defaults, and a request overrides them",
    "trust-remote-code": "leave it out: Baton never runs a checkpoint's code",
    "load-format": "leave it out: Baton reads the format from the checkpoint",
    "task runner convert is-embedding": "leave it out: every model serves /v1/embeddings",
    "q": "use {quantization}",
    # Sizes
    "max-model-len max-model-length max-seq-len": "use {context_length}",
    "max-num-seqs max-batch-size": "use {max_running_requests}",
    "max-num-batched-tokens max-prefill-tokens": "use {chunked_prefill_size}",
    "gpu-memory-utilization": "leave it out to use all free memory, or use {mem_fraction_static}, which "
    "covers only weights and KV",
    "num-gpu-blocks-override kv-cache-memory-bytes": "use {max_total_tokens}, which counts tokens",
    "block-size": "use {page_size}",
    "cpu-offload-gb": "leave it out: weights stay on the device",
    "swap-space kv-offloading-size hicache-size hicache-ratio": "use {host_cache_size}, such as 64Gi",
    "enable-hierarchical-cache kv-offloading-backend": "the host cache is on; size it with {host_cache_size}",
    "hicache-storage-backend": "set spec.kvStore in a manifest",
    # Parallelism
    "tensor-parallel-size tensor-parallel tp": "use {tp_size}",
    "pipeline-parallel-size pp": "use {pp_size}",
    "data-parallel-size dp-size dp": "use {decode} for whole copies of the model, or {attn_dp_size} for "
    "data-parallel attention",
    "enable-dp-attention": "use {attn_dp_size}",
    "enable-expert-parallel expert-parallel-size enable-ep-moe ep": "use {ep_size}",
    "all2all-backend enable-deepep-moe": "use {moe_a2a_backend}",
    "enable-eplb eplb-config": "EPLB is on; tune it with {ep_num_redundant_experts} and "
    "{eplb_rebalance_num_iterations}",
    "nnodes node-rank dist-init-addr master-addr distributed-executor-backend": "use {nodes}",
    "replica-count": "use {decode}",
    # Disaggregation
    "kv-transfer-config disaggregation-mode": "use {prefill} and {decode}",
    "disaggregation-transfer-backend": "use {transfer_backend}",
    "disaggregation-bootstrap-port": "leave it out: the router introduces the workers",
    # Speculative decoding
    "speculative-config": "use {speculative_algorithm}, {speculative_draft_model_path} and "
    "{speculative_num_steps}",
    "speculative-model speculative-draft-model": "use {speculative_draft_model_path}",
    "num-speculative-tokens speculative-num-draft-tokens": "use {speculative_num_steps}",
    "speculative-eagle-topk": "leave it out: drafts are a chain, as with 1",
    # The API
    "lora-modules lora-paths enable-lora": "use {adapters} for each adapter's name and source",
    "max-loras max-lora-rank max-cpu-loras max-loras-per-batch": "leave it out: adapters share one "
    "pool, whose size is {lora_pool_gib}",
    "enable-auto-tool-choice": "leave it out: tool calls are on, and {tool_call_parser} sets their format",
    "enable-reasoning": "leave it out: reasoning is parsed, and {reasoning_parser} sets its format",
    "default-chat-template-kwargs": "send `chat_template_kwargs` in requests, or use {chat_template}",
    "chat-template-content-format": "leave it out: Baton reads it off the template",
    "guided-decoding-backend grammar-backend structured-outputs-config": "leave it out: structured output "
    "is on, with llguidance",
    "limit-mm-per-prompt enable-multimodal": "leave it out: a vision model takes images",
    "allowed-media-domains": "use {image_hosts}",
    "allowed-origins cors-origins": "use {origins} for each origin",
    "allowed-methods allowed-headers": "use {origins}, which allows every method and header",
    "ssl-keyfile ssl-certfile": "end TLS in a proxy or a gateway in front of Baton",
    "seed random-seed": "send `seed` in requests",
    "enable-deterministic-inference": "use {deterministic}",
    # What is always on
    "enable-prefix-caching enable-chunked-prefill async-scheduling enable-metrics enable-cache-report "
    "enable-prompt-tokens-details enable-log-requests log-requests": "leave it out: it is always on",
    "no-enable-prefix-caching disable-radix-cache": "give each request its own `cache_salt`",
    "no-enable-chunked-prefill": "raise {chunked_prefill_size}",
    "enforce-eager disable-cuda-graph cuda-graph-max-bs compilation-config enable-torch-compile": "leave it "
    "out: Baton decides which steps are CUDA graphs",
    "disable-log-requests disable-log-stats uvicorn-log-level log-level": "leave it out: Baton logs one line "
    "for each request, without its text",
    # Charts and other operators
    "args extra-args vllm-config engine-args": "use the fields of {engine}",
    "env node-selector tolerations affinity": "use {pod_template}",
}

# Those that the CRD refuses by name, too. Each is a row in `kubectl explain`, so they are few.
COMMONEST_FIELDS = (
    "revision",
    "maxModelLen",
    "maxNumSeqs",
    "maxNumBatchedTokens",
    "gpuMemoryUtilization",
    "tensorParallelSize",
    "pipelineParallelSize",
    "dataParallelSize",
    "enableExpertParallel",
    "speculativeConfig",
)

# By engine option: Baton's value, and the others' for it. Case and punctuation need no entry.
VALUES = {
    "dtype": {"float16": "half fp16", "bfloat16": "bf16", "float32": "float fp32"},
    "quantization": {"auto": "awq awq_marlin compressed-tensors w4afp8 w8a8_fp8 blockwise_int8 none"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8 fp8_e5m2", "auto": "bf16 bfloat16 float16"},
    "attention_backend": {
        "auto": "flash_attn fa3 fa4 flashmla cutlass_mla trtllm_mha trtllm_mla xformers",
        "triton": "triton_attn triton_mla",
        "torch": "torch_native torch_sdpa",
    },
    "moe_a2a_backend": {"deepep": "deepep_high_throughput deepep_low_latency"},
    "speculative_algorithm": {"NEXTN": "mtp deepseek_mtp", "STANDALONE": "draft_model"},
    "tool_call_parser": {
        "hermes": "qwen qwen25 qwen3",
        "llama3": "llama3_json",
        "glm45": "glm",
        "qwen3_coder": "qwen3_xml step3p5",
        "llama4": "llama4_json",
        "pythonic": "llama4_pythonic",
        "phi4": "phi4_mini_json",
        "gpt-oss": "openai",
    },
    "reasoning_parser": {
        "qwen3": "qwen3-thinking deepseek-v3 minimax minimax_m2 nemotron_3 nemotron_v3",
        "gpt-oss": "openai_gptoss",
    },
    "transfer_backend": {"mooncake": "nixl"},
}


def _key(name: str) -> str:
    """The same for `--max-model-len`, `max_model_len` and `maxModelLen`."""
    return re.sub(r"[-_]", "", name).lower()


_OWN = {name: f"use {{{name}}}" for name in EngineOptions.model_fields}
ADVICE = {_key(name): advice for names, advice in (_OWN | _NAMES).items() for name in names.split()}


def _advice(name: str, spell: Callable[[Setting], str]) -> str | None:
    advice = ADVICE.get(_key(name))
    return advice and advice.format_map({key: spell(setting) for key, setting in SETTINGS.items()})


def field_advice(name: str, role: str | None = None) -> str | None:
    """For a field that a manifest should not have, perhaps in the section of a worker `role`."""

    def spell(setting: Setting) -> str:
        own = re.fullmatch(r"decode\.(nodes)|(engine.*|podTemplate)", setting.field)
        return f"spec.{role}.{own[1] or own[2]}" if role and own else f"spec.{setting.field}"

    return _advice(name, spell)


def value_advice(option: str, value: object) -> str | None:
    """For a value that an engine option does not take. `option` is in any spelling."""
    for name, field in EngineOptions.model_fields.items():
        if _key(name) == _key(option):
            for own in get_args(field.annotation):
                spellings = f"{own} {VALUES.get(name, {}).get(own, '')}".split()
                if isinstance(own, str) and _key(str(value)) in map(_key, spellings):
                    return f"use {own}"
    return None


class AdvisingParser(argparse.ArgumentParser):
    """Names Baton's equivalent for each flag and value of another server, all in one error."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        args = list(sys.argv[1:] if args is None else args)
        # Before parsing, which would take such a flag's value for the model, or stop at the first.
        if problems := list(self._problems(list(takewhile("--".__ne__, args)))):
            self.exit(2, "".join(f"{self.prog}: error: {problem}\n" for problem in problems))
        return super().parse_known_args(args, namespace)

    def _problems(self, words: list[str]) -> Iterator[str]:
        for word, following in zip(words, [*words[1:], ""], strict=False):
            flag, has_value, value = word.partition("=")
            if action := self._option_string_actions.get(flag):
                value = value if has_value else following
                if action.choices and value not in action.choices and (advice := value_advice(flag, value)):
                    yield f"{flag} {value}: unknown value; {advice}"
            # vLLM sets one key of a JSON flag as in `--speculative-config.method`.
            elif flag.startswith("-") and (advice := _advice(flag.partition(".")[0], self._spell)):
                yield f"{flag}: unknown flag; {advice}"

    def _spell(self, setting: Setting) -> str:
        known = setting.flag and setting.flag in self._option_string_actions
        return str(setting.flag) if known else f"spec.{setting.field} in a manifest"
