"""From the options to a drafter, and what it changes about an engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from baton_runtime.checkpoint import Checkpoint
from baton_runtime.engine.backends import attention_shapes, build_attention, place
from baton_runtime.engine.balancing import Balancer
from baton_runtime.engine.speculation.drafter import DRAFT, Drafter
from baton_runtime.engine.speculation.drafting import HeadDrafter, Standalone
from baton_runtime.engine.speculation.lookup import Lookup
from baton_runtime.engine.speculation.verifier import RankVerifier, Verifier
from baton_runtime.layers.attention.chains import PlanChains, plan_plain
from baton_runtime.layers.attention.interface import Alternate, AttentionBackend, AttentionShape, LatentShape
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import Placement
from baton_runtime.models.catalog import read_config
from baton_runtime.models.decoder import Decoder
from baton_runtime.models.head_weights import load_eagle, load_eagle3, load_nextn, open_tensors
from baton_runtime.models.heads import Head
from baton_runtime.models.weights import destinations, load_model
from baton_runtime.options import NEED_DRAFT_MODEL, ConfigurationError, EngineOptions
from baton_runtime.parallel.groups import Groups
from baton_runtime.scheduler.limits import Limits

VOCABULARY_PADDING = 1024  # by how much the sizes of one family differ
# A head whose config sets one of these computes otherwise, or has other names, than those in models/heads.py.
OTHER_HEADS = ("speculators_model_type", "norm_before_residual")


@dataclass(frozen=True)
class Speculation:
    drafter: Callable[[Limits], Drafter]
    plan: PlanChains
    weight_bytes: int = 0
    digest: str = ""

    def engine(
        self,
        model: Decoder,
        at: Placement,
        attention: AttentionBackend,
        limits: Limits,
        hidden_size: int,
        samples: bool,
        balancer: Balancer | None,
    ) -> Verifier:
        drafter = self.drafter(limits)
        attention = drafter.beside(attention)
        if at.groups.topology.ranks == 1:
            engine = Verifier(model, at.kernels, attention, limits, at.device, samples)
        else:
            engine = RankVerifier(model, at, attention, limits, hidden_size, samples, balancer)
        engine.speculate(drafter, self.plan, at)
        engine.draft_digest = self.digest
        return engine


def check_speculation(config: ModelConfig, options: EngineOptions) -> None:
    """It needs only the config.json of each model, so it comes before the weights are fetched."""
    algorithm, path = options.speculative_algorithm, options.speculative_draft_model_path
    flag, needs_path = f"--speculative-algorithm {algorithm}", algorithm in NEED_DRAFT_MODEL
    if needs_path != bool(path):
        raise ConfigurationError(
            f"{flag} {'needs' if needs_path else 'takes no'} --speculative-draft-model-path"
        )
    if algorithm == "NONE":
        return
    if options.pp_size > 1:
        raise ConfigurationError(f"{flag} cannot be used with --pp-size {options.pp_size}")
    if config.vision:
        raise ConfigurationError(f"{flag} cannot be used with a model that takes images")
    if algorithm == "NEXTN" and not config.num_nextn_predict_layers:
        raise ConfigurationError(f"{flag} needs a model with num_nextn_predict_layers, such as DeepSeek-V3")
    if path:
        _open_draft(options, config)


def load_speculation(
    config: ModelConfig,
    options: EngineOptions,
    model: Decoder,
    weights: list[Path],
    at: Placement,
    attention: AttentionBackend,
    limits: Limits,
) -> Speculation | None:
    """Adds the drafter's KV regions to the model's."""
    if (algorithm := options.speculative_algorithm) == "NONE":
        return None
    if not model.generates:
        raise ConfigurationError(
            f"--speculative-algorithm {algorithm} needs a model with a language-model head"
        )
    fused = attention.name != "torch"
    plan = chain_attention(config, limits, at, fused)
    if algorithm == "NGRAM":
        return Speculation(partial(Lookup, device=at.device), plan)
    if algorithm == "NEXTN":
        head = load_nextn(config, model, open_tensors(weights), at)
        return Speculation(_head_drafter(head, model, plan, config, at), plan, _adopt(head, model))
    checkpoint, own = _open_draft(options, config)
    raw = checkpoint.config
    alone = place(own, at.device, at.dtype, Groups())  # every rank has the whole drafter
    own_plan = chain_attention(own, limits, alone, fused)
    if algorithm == "STANDALONE":
        draft = load_model(own, alone, files := checkpoint.weight_files())
        backend = build_attention("triton" if fused else "torch", own, limits, alone)
        sizes = own.vocab_size, config.vocab_size
        digest = open_tensors(files).digest(raw)
        return Speculation(
            lambda _: Standalone(draft, backend, own_plan, *sizes), plan, _adopt(draft, model), digest
        )
    stored = open_tensors(checkpoint.head_files())
    if algorithm == "EAGLE":
        head = load_eagle(own, config, stored, alone)
    else:
        head = load_eagle3(raw, own, config, model, stored, alone)
    return Speculation(
        _head_drafter(head, model, own_plan, own, at), plan, _adopt(head, model), stored.digest(raw)
    )


def _open_draft(options: EngineOptions, target: ModelConfig) -> tuple[Checkpoint, ModelConfig]:
    """A head is a Llama layer, whatever its config calls it. Every drafter goes as far as the model does."""
    head = (algorithm := options.speculative_algorithm) != "STANDALONE"
    try:
        checkpoint = Checkpoint.from_source(options.speculative_draft_model_path or "")
        raw = checkpoint.config
        if key := next(filter(raw.get, OTHER_HEADS), None):
            raise ConfigurationError(f"unsupported model: a head with {key}")
        config = read_config(raw | {"architectures": ["LlamaForCausalLM"]} if head else raw, None)
    except ConfigurationError as error:  # the operator knows a fault by its first words
        raise ConfigurationError(f"{error} (--speculative-draft-model-path)") from None
    fault = None
    if abs(config.vocab_size - target.vocab_size) > (0 if head else VOCABULARY_PADDING):
        fault = f"has a vocabulary of {config.vocab_size}, and the model one of {target.vocab_size}"
    elif head and (config.num_hidden_layers != 1 or config.quantization):
        fault = f"is no {algorithm} head, which has one layer and is not quantized"
    elif config.mixture or config.latent or config.vision or not config.needs_head:
        fault = "must be a dense text model with a language-model head"
    if fault:
        raise ConfigurationError(f"--speculative-draft-model-path: the draft model {fault}")
    return checkpoint, structs.replace(config, context_length=target.context_length)


def _adopt(drafter: Head | Decoder, model: Decoder) -> int:
    """Returns the bytes of the drafter's weights."""
    model.regions += tuple(structs.replace(region, name=DRAFT + region.name) for region in drafter.regions)
    return sum(piece.target.nbytes for piece in destinations(drafter))


def _head_drafter(
    head: Head, model: Decoder, plan: PlanChains, config: ModelConfig, at: Placement
) -> Callable[[Limits], Drafter]:
    return lambda limits: HeadDrafter(
        head, model, plan, at.empty(limits.max_running + 1, config.hidden_size).zero_()
    )


def chain_attention(config: ModelConfig, limits: Limits, at: Placement, fused: bool) -> PlanChains:
    shape, latent = attention_shapes(config, limits, at)
    whole = _plan(shape, latent, at, fused)
    if not (window := config.window) or not (layers := config.windowed_layers):
        return whole
    windowed = _plan(replace(shape, window=window.size, chunked=window.chunked), None, at, fused)
    if len(layers) == config.num_hidden_layers:
        return windowed
    return lambda chains: Alternate(whole(chains), windowed(chains))


def _plan(shape: AttentionShape, latent: LatentShape | None, at: Placement, fused: bool) -> PlanChains:
    if not fused:
        return partial(plan_plain, shape, latent)
    from baton_runtime.layers.attention.triton_chains import plan_latent, plan_per_head
    from baton_runtime.layers.attention.triton_latent import TritonAbsorbed

    if latent:
        return partial(plan_latent, shape, latent, TritonAbsorbed(shape, latent, at.dtype, at.device))
    return partial(plan_per_head, shape)
