"""From the options to a drafter, and what it changes about an engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from msgspec import structs

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_vocabulary
from baton_runtime.layers.attention.interface import GroupedAttention
from baton_runtime.layers.attention.verify import PlanVerify
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.moe.eplb import ExpertBalancer
from baton_runtime.layers.weight_shards import weight_bytes
from baton_runtime.loader.finiteness import check_weights
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.weight_hash import WeightHash
from baton_runtime.loader.weights import WeightLoader, build_model
from baton_runtime.model_runner.backends import build_attention, build_context, verify_attention
from baton_runtime.models.interface import Model
from baton_runtime.models.registry import read_config
from baton_runtime.options import NEED_DRAFT_MODEL, ConfigurationError, EngineOptions
from baton_runtime.parallel.groups import ParallelGroups, RankGroup
from baton_runtime.protocol.messages import KVRegion
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.spec_decode.drafter import DRAFT, Drafter
from baton_runtime.spec_decode.eagle import EagleModel
from baton_runtime.spec_decode.eagle_config import Eagle3Config, read_eagle_config
from baton_runtime.spec_decode.eagle_weights import load_eagle, load_eagle3, load_nextn
from baton_runtime.spec_decode.model_drafters import EagleDrafter, StandaloneDrafter
from baton_runtime.spec_decode.ngram import NgramDrafter
from baton_runtime.spec_decode.verifier import RankVerifier, Verifier

VOCABULARY_PADDING = 1024  # by how much the sizes of one family differ
RENAMED_TOKENS = 0.05  # the share that may differ within a family, whose fine-tunes rename reserved ones


@dataclass(frozen=True)
class DraftCheckpoint:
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
    drafter: Callable[[EngineLimits], Drafter]
    plan: list[PlanVerify]  # by cache group
    weight_bytes: int = 0
    regions: tuple[KVRegion, ...] = ()
    digest: str = ""  # of a drafter whose KV is in the pool, and whose weights are not the model's

    @property
    def has_kv(self) -> bool:
        return self.weight_bytes > 0

    def engine(
        self,
        model: Model,
        at: BuildContext,
        attention: GroupedAttention,
        limits: EngineLimits,
        hidden_size: int,
        samples: bool,
        balancer: ExpertBalancer | None,
    ) -> Verifier:
        drafter = self.drafter(limits)
        attention = drafter.beside(attention)
        if at.groups.topology.ranks == 1:
            engine = Verifier(model, at.kernels, attention, limits, at.device, samples, self.regions)
        else:
            engine = RankVerifier(model, at, attention, limits, hidden_size, samples, balancer, self.regions)
        engine.speculate(drafter, self.plan, at)
        return engine


def check_speculation(
    config: ModelConfig, options: EngineOptions, device: torch.device
) -> DraftCheckpoint | None:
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
    if algorithm == "NEXTN" and not (config.num_nextn_predict_layers and config.moe):
        raise ConfigurationError(
            f"{flag} needs a model with num_nextn_predict_layers and experts, such as DeepSeek-V3"
        )
    with _blamed():
        return _open_draft(path, algorithm, config, device) if path else None


def load_speculation(
    config: ModelConfig,
    algorithm: str,
    draft: DraftCheckpoint | None,
    model: Model,
    loader: WeightLoader,
    at: BuildContext,
    attention: GroupedAttention,
    limits: EngineLimits,
) -> Speculation | None:
    if algorithm == "NONE":
        return None
    if not model.generates:
        raise ConfigurationError(
            f"--speculative-algorithm {algorithm} needs a model with a language-model head"
        )
    fused = attention.name != "torch"
    plan = verify_attention(config, limits, at, fused)
    if algorithm == "NGRAM":
        return Speculation(partial(NgramDrafter, device=at.device), plan)
    if not draft:
        with _blamed("--speculative-algorithm NEXTN"):
            head = load_nextn(config, loader, at)
        return Speculation(_head_drafter(head, model, plan[0], config, at), plan, *_adopt(head))
    own, files = draft.config, draft.weight_files()
    alone = build_context(own, at.device, at.dtype, ParallelGroups())  # every rank has the whole drafter
    own_plan = verify_attention(own, limits, alone, fused)
    with _blamed():
        stored = TensorFiles(files)
        digest = repr((sorted(draft.checkpoint.config.items()), WeightHash(stored, RankGroup()).result()))
        if not draft.is_head:
            small, own_loader = build_model(own, alone, stored)
            own_loader.fill(small)
            stored.check_unchanged()
            stored.close()
            backend = build_attention("triton" if fused else "torch", own, limits, alone)
            sizes = own.vocab_size, config.vocab_size
            return Speculation(
                lambda _: StandaloneDrafter(small, backend, own_plan, *sizes),
                plan,
                *_adopt(small),
                digest,
            )
        if draft.eagle3:
            head = load_eagle3(own, draft.eagle3, config, stored, alone)
        else:
            head = load_eagle(own, stored, alone)
        stored.check_unchanged()
        stored.close()
    return Speculation(_head_drafter(head, model, own_plan[0], own, at), plan, *_adopt(head), digest)


@contextmanager
def _blamed(flag: str = "--speculative-draft-model-path") -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise error.reworded(f"{error} ({flag})") from None


def _open_draft(source: str, algorithm: str, target: ModelConfig, device: torch.device) -> DraftCheckpoint:
    checkpoint, eagle3 = Checkpoint.from_source(source), None
    if head := algorithm != "STANDALONE":
        config, eagle3 = read_eagle_config(checkpoint.config, algorithm, target)
    else:
        config = _switching_with(target, read_config(checkpoint.config, None))
    fault = None
    if abs(config.vocab_size - target.vocab_size) > (0 if head else VOCABULARY_PADDING):
        fault = f"has a vocabulary of {config.vocab_size}, and the model one of {target.vocab_size}"
    elif head and (config.num_hidden_layers != 1 or config.quantization):
        fault = f"is no {algorithm} head, which has num_hidden_layers 1 and no quantization_config"
    elif config.moe or config.mla or config.vision or not config.needs_head:
        fault = "must be a dense text model with a language-model head"
    if fault:
        raise ConfigurationError(f"the draft model {fault}")
    as_stored = EngineOptions.model_validate({})
    return DraftCheckpoint(checkpoint, resolve_quantization(config, as_stored, device), head, eagle3)


def _switching_with(target: ModelConfig, own: ModelConfig) -> ModelConfig:
    """Pages are of the model's variants, so LongRoPE switches where the model's does, or is always long."""
    own = structs.replace(own, context_length=target.context_length)
    if own.rope_switch in (0, target.rope_switch):
        return own
    return own.with_long_rope()


def _adopt(drafter: EagleModel | Model) -> tuple[int, tuple[KVRegion, ...]]:
    """Returns the bytes of the drafter's weights, and its KV regions."""
    check_weights(drafter)
    if isinstance(drafter, EagleModel):
        layers, regions = (0, 1), drafter.regions
    else:
        layers, regions = (0, len(drafter.layers)), drafter.cache_layout.regions(drafter.layers)
    formats = {region.name: region for region in regions}.values()
    renamed = tuple(structs.replace(r, name=DRAFT + r.name, layers=layers, group=0) for r in formats)
    return weight_bytes(drafter), renamed


def _head_drafter(
    head: EagleModel, model: Model, plan: PlanVerify, config: ModelConfig, at: BuildContext
) -> Callable[[EngineLimits], Drafter]:
    return lambda limits: EagleDrafter(
        head, model, plan, at.empty(limits.max_running + 1, config.hidden_size).zero_()
    )
