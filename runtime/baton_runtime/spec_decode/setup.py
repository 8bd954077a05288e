"""The loading of each speculative algorithm's drafter."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from baton_runtime.layers.attention.verify import PlanVerify
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.weight_shards import weight_bytes
from baton_runtime.loader.finiteness import check_weights
from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.weight_hash import WeightHash
from baton_runtime.loader.weights import WeightLoader, build_model
from baton_runtime.model_runner.backends import build_attention, build_context, verify_attention
from baton_runtime.models.interface import Model
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import ParallelGroups, RankGroup
from baton_runtime.protocol.worker_info import KVRegion
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.spec_decode.draft_checkpoint import DraftCheckpoint, naming_flag
from baton_runtime.spec_decode.drafter import DRAFT_PREFIX, DraftCache, Drafter, SpeculationParts
from baton_runtime.spec_decode.eagle import EagleModel
from baton_runtime.spec_decode.eagle_weights import load_eagle, load_eagle3, load_nextn
from baton_runtime.spec_decode.model_drafters import EagleDrafter, StandaloneDrafter
from baton_runtime.spec_decode.ngram import NgramDrafter


class _TargetModel(NamedTuple):
    """The model whose tokens are drafted."""

    model: Model
    config: ModelConfig
    limits: EngineLimits
    ctx: BuildContext
    fused: bool  # whether attention runs on GPU kernels
    verify_attention: list[PlanVerify]


def load_speculation(
    algorithm: str,
    draft: DraftCheckpoint | None,
    config: ModelConfig,
    model: Model,
    loader: WeightLoader,
    limits: EngineLimits,
    ctx: BuildContext,
    fused: bool,
) -> SpeculationParts | None:
    """It reads none of the model's own weights, so those may be loaded afterwards."""
    if algorithm == "NONE":
        return None
    if not model.generates:
        raise ConfigurationError(
            f"--speculative-algorithm {algorithm} needs a model with a language-model head"
        )
    plans = verify_attention(config, limits, ctx, fused)
    if algorithm == "NGRAM":
        return SpeculationParts(lambda limits, _: NgramDrafter(limits, ctx.device), plans)
    target = _TargetModel(model, config, limits, ctx, fused, plans)
    if draft:
        return _load_checkpoint(draft, target)
    with naming_flag("--speculative-algorithm NEXTN"):
        draft_model = load_nextn(config, model, loader, ctx)
    return _eagle_parts(draft_model, config.hidden_size, plans[0], target)


def _load_checkpoint(draft: DraftCheckpoint, target: _TargetModel) -> SpeculationParts:
    """Every rank has the whole of such a draft model."""
    files = draft.weight_files()
    ctx = build_context(draft.config, target.ctx.device, target.ctx.dtype, ParallelGroups())
    plans = verify_attention(draft.config, target.limits, ctx, target.fused)
    with naming_flag():
        stored = TensorFiles(files)
        hashed = sorted(draft.checkpoint.config.items()), WeightHash(stored, RankGroup()).result()
        parts = (_load_eagle if draft.is_eagle else _load_standalone)(draft, stored, plans, ctx, target)
        stored.check_unchanged()
        stored.close()
    return replace(parts, weight_hash=repr(hashed))


def _load_standalone(
    draft: DraftCheckpoint,
    stored: TensorFiles,
    plans: list[PlanVerify],
    ctx: BuildContext,
    target: _TargetModel,
) -> SpeculationParts:
    model, loader = build_model(draft.config, ctx, stored)
    loader.fill(model)
    check_weights(model)
    attention = build_attention("triton" if target.fused else "torch", draft.config, target.limits, ctx)
    vocab_sizes = draft.config.vocab_size, target.config.vocab_size
    return SpeculationParts(
        lambda _, cache: StandaloneDrafter(model, attention, plans, *vocab_sizes, cache),
        target.verify_attention,
        _draft_regions(model.cache_layout.regions(model.cache_layers), len(model.cache_layers)),
        model.weight_bytes,
        attention=attention,
    )


def _load_eagle(
    draft: DraftCheckpoint,
    stored: TensorFiles,
    plans: list[PlanVerify],
    ctx: BuildContext,
    target: _TargetModel,
) -> SpeculationParts:
    draft_model: EagleModel
    if draft.eagle3:
        draft_model = load_eagle3(draft.config, draft.eagle3, target.config, stored, ctx)
    else:
        draft_model = load_eagle(draft.config, stored, ctx)
    return _eagle_parts(draft_model, draft.config.hidden_size, plans[0], target)


def _eagle_parts(
    draft_model: EagleModel, hidden_size: int, plan: PlanVerify, target: _TargetModel
) -> SpeculationParts:
    def build_drafter(limits: EngineLimits, cache: DraftCache) -> Drafter:
        states = target.ctx.empty(limits.max_running + 1, hidden_size).zero_()
        return EagleDrafter(draft_model, target.model, plan, states, cache)

    check_weights(draft_model)
    regions = _draft_regions(draft_model.regions, 1)
    return SpeculationParts(build_drafter, target.verify_attention, regions, weight_bytes(draft_model))


def _draft_regions(own: Iterable[KVRegion], layers: int) -> tuple[KVRegion, ...]:
    """One region for each of a draft model's tensors, with all its layers, in the first cache group."""
    by_name = {region.name: region for region in own}
    return tuple(
        structs.replace(region, name=DRAFT_PREFIX + name, layers=(0, layers), group=0)
        for name, region in by_name.items()
    )
