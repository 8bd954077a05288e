"""From the options to a drafter, and what it changes about an engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from msgspec import structs

from baton_runtime.checkpoint import Checkpoint
from baton_runtime.engine.backends import attention_shapes, build_attention, place
from baton_runtime.engine.balancing import Balancer
from baton_runtime.engine.finiteness import check_weights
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
from baton_runtime.models.head_config import Eagle3Config, read_head
from baton_runtime.models.head_weights import load_eagle, load_eagle3, load_nextn
from baton_runtime.models.heads import Head
from baton_runtime.models.quantization import settle_quantization
from baton_runtime.models.tensor_files import TensorFiles
from baton_runtime.models.weight_hash import WeightHash
from baton_runtime.models.weights import Loader, build_model, destinations
from baton_runtime.options import NEED_DRAFT_MODEL, ConfigurationError, EngineOptions
from baton_runtime.parallel.groups import Group, Groups
from baton_runtime.scheduler.limits import Limits
from baton_runtime.tokenizer_files import read_vocabulary

VOCABULARY_PADDING = 1024  # by how much the sizes of one family differ
RENAMED_TOKENS = 0.05  # the share that may differ within a family, whose fine-tunes rename reserved ones


@dataclass(frozen=True)
class Draft:
    """A draft model whose config suits the model's. It goes as far as the model does."""

    checkpoint: Checkpoint
    config: ModelConfig
    is_head: bool
    eagle3: Eagle3Config | None

    def weight_files(self) -> list[Path]:
        with _blamed():
            return self.checkpoint.weight_files()

    def check_tokenizer(self, model: Checkpoint) -> None:
        """Another family's vocabulary can have the same size. Its drafts would cost, and never hold."""
        with _blamed():
            own = {} if self.is_head else read_vocabulary(self.checkpoint)
        theirs = read_vocabulary(model) if own else {}
        others = [token for token in own if theirs.get(token) != own[token]]
        if len(others) > RENAMED_TOKENS * len(own):
            with _blamed():
                raise ConfigurationError(
                    f"the draft model has another tokenizer: {len(others)} of its {len(own)} tokens, "
                    f"such as {min(others, key=own.__getitem__)!r}, do not have the model's ids"
                )


@dataclass(frozen=True)
class Speculation:
    drafter: Callable[[Limits], Drafter]
    plan: PlanChains
    weight_bytes: int = 0
    digest: str = ""  # of a drafter whose KV is in the pool, and whose weights are not the model's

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
        return engine


def check_speculation(config: ModelConfig, options: EngineOptions, device: torch.device) -> Draft | None:
    """It needs only the config.json of each model, so it comes before the weights are fetched."""
    algorithm, path = options.speculative_algorithm, options.speculative_draft_model_path
    flag, needs_path = f"--speculative-algorithm {algorithm}", algorithm in NEED_DRAFT_MODEL
    if needs_path != bool(path):
        raise ConfigurationError(
            f"{flag} {'needs' if needs_path else 'takes no'} --speculative-draft-model-path"
        )
    if algorithm == "NONE":
        return None
    if options.pp_size > 1:
        raise ConfigurationError(f"{flag} cannot be used with --pp-size {options.pp_size}")
    if config.vision:
        raise ConfigurationError(f"{flag} cannot be used with a model that takes images")
    if algorithm == "NEXTN" and not (config.num_nextn_predict_layers and config.mixture):
        raise ConfigurationError(
            f"{flag} needs a model with num_nextn_predict_layers and experts, such as DeepSeek-V3"
        )
    with _blamed():
        return _open_draft(path, algorithm, config, device) if path else None


def load_speculation(
    config: ModelConfig,
    algorithm: str,
    draft: Draft | None,
    model: Decoder,
    loader: Loader,
    at: Placement,
    attention: AttentionBackend,
    limits: Limits,
) -> Speculation | None:
    """Adds the drafter's KV regions to the model's, whose weights it does not read."""
    if algorithm == "NONE":
        return None
    if not model.generates:
        raise ConfigurationError(
            f"--speculative-algorithm {algorithm} needs a model with a language-model head"
        )
    fused = attention.name != "torch"
    plan = chain_attention(config, limits, at, fused)
    if algorithm == "NGRAM":
        return Speculation(partial(Lookup, device=at.device), plan)
    if not draft:
        with _blamed("--speculative-algorithm NEXTN"):
            head = load_nextn(config, model, loader, at)
        return Speculation(_head_drafter(head, model, plan, config, at), plan, _adopt(head, model))
    own, files = draft.config, draft.weight_files()
    alone = place(own, at.device, at.dtype, Groups())  # every rank has the whole drafter
    own_plan = chain_attention(own, limits, alone, fused)
    with _blamed():
        stored = TensorFiles(files)
        digest = repr((sorted(draft.checkpoint.config.items()), WeightHash(stored, Group()).result()))
        if not draft.is_head:
            small, own_loader = build_model(own, alone, stored)
            own_loader.fill(small)
            stored.check_unchanged()
            stored.close()
            backend = build_attention("triton" if fused else "torch", own, limits, alone)
            sizes = own.vocab_size, config.vocab_size
            return Speculation(
                lambda _: Standalone(small, backend, own_plan, *sizes), plan, _adopt(small, model), digest
            )
        if draft.eagle3:
            head = load_eagle3(own, draft.eagle3, config, model, stored, alone)
        else:
            head = load_eagle(own, stored, alone)
        stored.check_unchanged()
        stored.close()
    return Speculation(_head_drafter(head, model, own_plan, own, at), plan, _adopt(head, model), digest)


@contextmanager
def _blamed(flag: str = "--speculative-draft-model-path") -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:  # the operator knows a fault by its first words
        raise ConfigurationError(f"{error} ({flag})") from None


def _open_draft(source: str, algorithm: str, target: ModelConfig, device: torch.device) -> Draft:
    checkpoint, eagle3 = Checkpoint.from_source(source), None
    if head := algorithm != "STANDALONE":
        config, eagle3 = read_head(checkpoint.config, algorithm, target)
    else:
        config = _switching_with(target, read_config(checkpoint.config, None))
    fault = None
    if abs(config.vocab_size - target.vocab_size) > (0 if head else VOCABULARY_PADDING):
        fault = f"has a vocabulary of {config.vocab_size}, and the model one of {target.vocab_size}"
    elif head and (config.num_hidden_layers != 1 or config.quantization):
        fault = f"is no {algorithm} head, which has num_hidden_layers 1 and no quantization_config"
    elif config.mixture or config.latent or config.vision or not config.needs_head:
        fault = "must be a dense text model with a language-model head"
    if fault:
        raise ConfigurationError(f"the draft model {fault}")
    as_stored = EngineOptions.model_validate({})
    return Draft(checkpoint, settle_quantization(config, as_stored, device), head, eagle3)


def _switching_with(target: ModelConfig, own: ModelConfig) -> ModelConfig:
    """Pages are of the model's variants, so LongRoPE switches where the model's does, or is always long."""
    own = structs.replace(own, context_length=target.context_length)
    if own.rope_switch in (0, target.rope_switch):
        return own
    return structs.replace(own, rope_parameters=own.rope_parameters | {"long": True})


def _adopt(drafter: Head | Decoder, model: Decoder) -> int:
    """Returns the bytes of the drafter's weights."""
    check_weights(drafter)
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
