"""Engine options, and the variables and error codes that a launcher shares with the processes it starts.

`EngineOptions` is the single source of the command-line flags, the CRD schema and the reference page.
"""

import argparse
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from baton_runtime.sources import REMOTE_FORMS, REMOTE_PATTERN

SECRET_ENV = "BATON_SERVICE_SECRET"
API_KEY_ENV = "BATON_API_KEY"
POD_NAME_ENV = "BATON_POD_NAME"
# A router's pod has these in place of the flags, at which an image of 0.1.0 would exit.
LIVE_CONFIG_ENV, PEERS_ENV = "BATON_LIVE_CONFIG", "BATON_PEERS"
KERNELS_ENV = "BATON_KERNELS"  # the folder in which a pod compiles
KERNEL_STORE_ENV = "BATON_KERNEL_STORE"  # the one through which pods share the results
# The commit or digest that the service's first worker resolved the model to. It outranks a branch or a tag.
MODEL_PIN_ENV = "BATON_MODEL_PIN"
PLAIN_REGISTRIES_ENV = "BATON_PLAIN_HTTP_REGISTRIES"
ROUTER_MEMORY_ENV = "BATON_ROUTER_MEMORY_MIB"
ROUTER_MEMORY_MIB = 2048  # docs/reference/limits.md adds it up
STORE_PASSWORD_ENV = "BATON_RESPONSE_STORE_PASSWORD"
RESPONSE_RETENTION_SECONDS = 24 * 3600

# The exit status of a process that a restart cannot help (EX_CONFIG). Its `ErrorLine` says why.
EXIT_MISCONFIGURED = 78

# A host from which a router may fetch images: a name or an address, perhaps with a port.
_PORT = "[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
HOST_PATTERN = rf"^([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:({_PORT}))?$"

# A server for stored responses. A password has no place in it, since arguments and manifests are not secret.
STORE_URL_PATTERN = rf"^(valkeys?|rediss?)://([A-Za-z0-9_.-]+@)?{HOST_PATTERN[1:-1]}(/[0-9]{{1,5}})?$"
STORE_URL_FORM = (
    "`valkey://[USER@]HOST[:PORT][/DB]`, or the same with `redis`, or for TLS `valkeys` or `rediss`"
)

# The origin of web pages that may call the API.
ORIGIN_PATTERN = rf"^(\*|[A-Za-z][A-Za-z0-9+.-]*://{HOST_PATTERN[1:-1]}/?)$"
ORIGIN_FORM = "`SCHEME://HOST` or `SCHEME://HOST:PORT`, or `*` for all"

# A number of bytes, as Kubernetes writes it.
SIZE_PATTERN = r"^([0-9]{1,15}(\.[0-9]{1,9})?)([KMGT]i|[kMGT])?$"
SIZE_FORM = "a size such as `64Gi` or `45G`"
ByteSize = Annotated[
    int | str,
    BeforeValidator(lambda size: _checked_size(size)),
    Field(json_schema_extra={"pattern": SIZE_PATTERN, "minimum": 0}),
]
MIN_STORE_BYTES = 16 << 20  # the least that Mooncake Store takes

# Options that enter the model's fingerprint: prefill and decode pair only if they agree on them.
FINGERPRINT_OPTIONS = (
    "model_impl",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "speculative_algorithm",
    "speculative_draft_model_path",
)
# Options that describe the way between the roles, and so must also be the same on both.
TRANSPORT_OPTIONS = ("transfer_backend", "transfer_protocol")

NEED_DRAFT_MODEL = ("STANDALONE", "EAGLE", "EAGLE3")

MAX_ADAPTERS = 500
ADAPTER_NAME = r"^[A-Za-z0-9][-A-Za-z0-9._/:]*$"

# Where an adapter or a draft model comes from. The operator turns a claim's address into a path.
SOURCE_PATTERN = rf"^(pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|/.*|[^:]+|{REMOTE_PATTERN})$"
SOURCE_FORMS = (
    f"a Hugging Face id with an optional `@revision`, {REMOTE_FORMS}, `pvc://claim/path`, or a `/path` in "
    "the workers' file system"
)


class ConfigurationError(Exception):
    """The model or the options cannot work as given. The message says what to change.

    A process that exits with one reports its `code`. Other releases read it, so it never changes.
    """

    code: ClassVar[str] = "misconfigured"

    @staticmethod
    def from_code(code: str, message: str) -> "ConfigurationError":
        """Rebuilds the error of another process."""
        kinds = (kind for kind in ConfigurationError.__subclasses__() if kind.code == code)
        return next(kinds, ConfigurationError)(message)

    def reworded(self, message: str) -> Self:
        """An error with the same code, for a caller that adds context."""
        return type(self)(message)


class ModelNotFound(ConfigurationError):
    code = "model_not_found"


class ModelGated(ConfigurationError):
    code = "model_gated"


class ModelDownloadFailed(ConfigurationError):
    code = "model_download_failed"


class ModelChanged(ConfigurationError):
    code = "model_changed"


class MissingCredentials(ConfigurationError):
    code = "missing_credentials"


class AccessDenied(ConfigurationError):
    code = "access_denied"


class UnsupportedModel(ConfigurationError):
    code = "unsupported_model"


class NonFiniteModel(ConfigurationError):
    code = "non_finite_model"


class FaultyKernel(ConfigurationError):
    code = "faulty_kernel"


class OutOfMemory(ConfigurationError):
    code = "out_of_memory"


class ErrorLine(NamedTuple):
    """The log line in which a process says why it exits: `error: MESSAGE [code=CODE]`.

    The kubelet copies the last 2 KiB of the log into the pod's termination message. The code comes last, so
    it survives when a long message is cut.
    """

    code: str
    message: str

    def __str__(self) -> str:
        return f"error: {' '.join(self.message.splitlines())} [code={self.code}]"

    @classmethod
    def parse(cls, line: str) -> Self | None:
        found = re.fullmatch(r"(?:error: )?(.*) \[code=(\w+)\]", line)
        return cls(found[2], found[1]) if found else None


class EngineOptions(BaseModel):
    """How a worker runs its model."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
    )

    model_impl: Literal["auto", "transformers"] = Field(
        "auto",
        description="`auto` runs Baton's own code for a model, or transformers' if Baton has none. "
        "`transformers` always runs transformers', which is slower.",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto",
        description="Type of activations, and of weights and KV that are not quantized. `auto` is float32 "
        "on a CPU; on a GPU it is bfloat16, or float16 for a float16 checkpoint or a GPU older than Ampere.",
    )
    quantization: Literal["auto", "fp8"] = Field(
        "auto",
        description="`auto` runs the weights as the checkpoint has them, quantized or not. `fp8` also "
        "quantizes those of a 16-bit checkpoint as they are loaded.",
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = Field(
        "auto",
        description="`auto` is `dtype`. `fp8_e4m3` stores a byte for each value, in the cache and in the "
        "handoff, with the checkpoint's scales if it has any.",
    )
    deterministic: bool | None = Field(
        None,
        description="Whether a request gets the same tokens and logprobs, bit for bit, in any batch. `true` "
        "also takes slower kernels for that, and refuses what cannot keep it. `false` is "
        "`--no-deterministic`. Default: on wherever it costs no speed.",
    )
    context_length: int | None = Field(
        None, ge=2, description="Most tokens in a prompt and its output together. Default: the model's own."
    )
    max_total_tokens: int | None = Field(
        None, ge=2, description="Most tokens in the KV pool. Default: what memory allows."
    )
    max_mamba_cache_size: int | None = Field(
        None,
        ge=2,
        description="Recurrent states that a worker of a hybrid model keeps, for running requests and for "
        "the prefix cache. Default: four for each request that may run, in at most half the KV pool.",
    )
    max_running_requests: int | None = Field(
        None,
        ge=1,
        le=16384,
        description="Most requests that hold pages at one time. Default: 256 on a GPU, 64 on a CPU.",
    )
    max_queued_requests: int = Field(
        256, ge=0, description="Most requests that wait at a worker for their turn. Further ones get a 429."
    )
    chunked_prefill_size: int | None = Field(
        None,
        ge=1,
        description="Most prompt tokens in one step of an attention DP rank. Default: 512 on a CPU; on a "
        "GPU, 8192 for decode workers and 4096 for prefill workers, divided among the DP ranks down "
        "to 512.",
    )
    page_size: int = Field(16, ge=1, le=1024, description="Tokens in a KV page.")
    mem_fraction_static: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Share of the device's memory for the weights and the KV pool. "
        "Default on a GPU: all that the largest step leaves free.",
    )
    host_cache_size: ByteSize | None = Field(
        None,
        description=f"Host memory of each pod for KV that the device evicts: {SIZE_FORM}, or 0 for "
        "none. Default: half of the container's memory limit, or without one at most 16Gi for each rank.",
    )
    lora_pool_gib: float | None = Field(
        None,
        ge=0,
        le=1024,
        description="GiB on each rank for the LoRA adapters in use. With 0 no adapter loads. Default: room "
        "for one of rank 512 or 32 of rank 16, but at most 5% of the KV pool's memory.",
    )
    attention_backend: Literal["auto", "flashinfer", "triton", "torch"] = Field(
        "auto",
        description="`auto` is torch on a CPU. On a GPU it is Triton, Baton's own kernels. "
        "A worker that is not deterministic, and cannot use the one for Hopper, takes FlashInfer for "
        "prompts.",
    )
    tp_size: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Ranks that share each layer. Default: a replica's GPUs divided by its stages.",
    )
    pp_size: int = Field(1, ge=1, le=256, description="Pipeline stages, each with a run of the layers.")
    attn_dp_size: int = Field(
        1,
        ge=1,
        le=1024,
        description="Attention DP ranks in a pipeline stage. Each has its own requests and KV pages.",
    )
    ep_size: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Sets that a layer's experts are split into. Default: 1, or one for each rank of a stage "
        "with an all-to-all backend.",
    )
    moe_a2a_backend: Literal["none", "torch", "deepep"] = Field(
        "none",
        alias="moeA2aBackend",  # the generator would start a word after the digit
        description="How tokens reach their experts. With `none` every rank sees every token, and the "
        "results are summed.",
    )
    deepep_mode: Literal["auto", "normal", "low_latency"] = Field(
        "auto",
        description="`auto` is `low_latency` for a decode worker's small steps, which can then be CUDA "
        "graphs, and `normal` for all others.",
    )
    moe_dispatch_dtype: Literal["auto", "model", "fp8"] = Field(
        "auto",
        description="Type in which an all-to-all backend sends tokens. `fp8` halves the bytes, and changes "
        "outputs slightly. `auto` is `fp8` only for experts that round their inputs so anyway.",
    )
    ep_num_redundant_experts: int = Field(
        0,
        ge=0,
        description="Extra copies of a layer's busiest experts, over all ranks. Rounded up until every rank "
        "holds equally many experts.",
    )
    eplb_rebalance_num_iterations: int = Field(
        1000,
        ge=0,
        description="Steps between two chances for a layer's experts to move to less busy ranks. "
        "With 0 they never move.",
    )
    speculative_algorithm: Literal["NONE", "NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN"] = Field(
        "NONE",
        description="Where drafts come from: the request's own text, a small model, an EAGLE draft model, "
        "or the model's multi-token prediction layer. Drafts change no deterministic output.",
    )
    speculative_draft_model_path: str | None = Field(
        None,
        pattern=SOURCE_PATTERN,
        max_length=1024,
        description=f"For `STANDALONE`, `EAGLE` and `EAGLE3`: {SOURCE_FORMS}.",
    )
    speculative_num_steps: int = Field(
        4,
        ge=1,
        le=16,
        description="Most drafts that a step verifies for one request. A worker uses fewer, or none, when "
        "that is faster.",
    )
    chat_template: str | None = Field(
        None,
        min_length=1,
        description="A Jinja chat template, or the path of one on the workers. Default: the model's own.",
    )
    tool_call_parser: Literal[
        "auto", "deepseekv3", "deepseekv31", "deepseekv32", "gemma4", "glm45", "glm47", "gpt-oss", "granite",
        "hermes", "kimi_k2", "llama3", "llama4", "minimax-m2", "mistral", "phi4", "pythonic", "qwen3_coder",
    ] = Field(
        "auto", description="The format of the model's tool calls. `auto` reads it off the chat template."
    )  # fmt: skip
    reasoning_parser: Literal[
        "auto", "none", "deepseek-r1", "gemma4", "glm45", "gpt-oss", "kimi_k2", "mistral", "qwen3"
    ] = Field(
        "auto", description="The format of the model's reasoning. `auto` reads it off the chat template."
    )
    disaggregate: Literal["auto", "always"] = Field(
        "auto",
        description="`auto` lets a decode worker compute a prompt itself when that is cheaper or no "
        "prefill worker can. `always` never does.",
    )
    transfer_backend: Literal["auto", "mooncake", "local"] = Field(
        "auto",
        description="How KV moves. `local` works between processes on one host. `auto` is `local` under "
        "`baton serve` and `mooncake` in pods.",
    )
    transfer_protocol: Literal["auto", "rdma", "tcp"] = Field(
        "auto",
        description="Mooncake's protocol. `auto` is RDMA between workers where it works, or else TCP. "
        "`rdma` fails instead of falling back.",
    )
    disaggregation_ib_device: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9_.-]+(,[A-Za-z0-9_.-]+)*$",
        description="RDMA devices for Mooncake, separated by commas. Default: all.",
    )
    disaggregation_bootstrap_timeout: float = Field(
        5, gt=0, description="Seconds that a decode worker may take to reach a prefill worker."
    )
    disaggregation_waiting_timeout: float = Field(
        300, gt=0, description="Seconds that a handoff may go without new KV from a live prefill worker."
    )
    watchdog_timeout: float = Field(
        300, gt=0, description="Seconds after which a step counts as hung and the worker's `/health` fails."
    )

    @property
    def host_cache_bytes(self) -> int | None:
        return None if self.host_cache_size is None else bytes_of(self.host_cache_size, "--host-cache-size")

    def overridden_by(self, other: "EngineOptions") -> Self:
        """These options, with the fields that `other` sets explicitly taken from it."""
        return self.model_copy(update=other.model_dump(exclude_unset=True, exclude_none=True))

    def to_flags(self) -> list[str]:
        """The flags that `from_flags` turns back into these options."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        return [
            flag_of(name if value else f"no_{name}")
            if isinstance(value, bool)
            else f"{flag_of(name)}={value}"
            for name, value in given.items()
        ]

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("engine options")
        for name, schema in cls.model_json_schema(by_alias=False)["properties"].items():
            default = "" if schema["default"] is None else f" Default: {schema['default']}."
            choices, text = schema.get("enum"), (schema["description"] + default).replace("%", "%%")
            if {"type": "boolean"} in schema.get("anyOf", ()):
                group.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, help=text)
            else:
                group.add_argument(
                    flag_of(name), choices=choices, metavar=None if choices else "VALUE", help=text
                )

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        given: dict[str, Any] = {
            name: value for name in cls.model_fields if (value := getattr(flags, name)) is not None
        }
        try:
            return cls.model_validate(given, by_alias=False, by_name=True)
        except ValidationError as error:
            problems = (f"{flag_of(str(e['loc'][0]))} {e['input']}: {e['msg']}" for e in error.errors())
            raise ConfigurationError("; ".join(problems)) from None


def bytes_of(size: int | str, what: str) -> int:
    if not (found := re.fullmatch(SIZE_PATTERN, str(size))):
        raise ConfigurationError(f"{what} {size!r} is not {SIZE_FORM}")
    unit = found[3] or " "
    return int(Decimal(found[1]) * (1024 if unit.endswith("i") else 1000) ** " KMGT".index(unit[0].upper()))


def _checked_size(size: object) -> object:
    if not re.fullmatch(SIZE_PATTERN, str(size)):
        raise ValueError(f"must be {SIZE_FORM}")
    return size


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_lora_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        metavar="NAME=SOURCE",
        help="serve the PEFT adapter of this folder, Hugging Face id or URL as the model NAME; repeatable",
    )


def read_lora_flags(given: Iterable[str]) -> dict[str, str]:
    """Each adapter's source, in the order of their names."""
    sources: dict[str, str] = {}
    for text in given:
        name, _, source = text.partition("=")
        if not (source and re.fullmatch(ADAPTER_NAME, name)):
            raise ConfigurationError(
                f"--lora {text!r} is not NAME=SOURCE, with a name of letters, digits and - . _ / :"
            )
        if name in sources:
            raise ConfigurationError(f"--lora names {name!r} twice")
        sources[name] = source
    if len(sources) > MAX_ADAPTERS:
        raise ConfigurationError(f"--lora names {len(sources)} adapters, and a worker takes {MAX_ADAPTERS}")
    return dict(sorted(sources.items()))
