"""Tensor parallelism for a transformers model, by the plan in its config. The rest stays whole."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.parallel.groups import RankGroup

EXPERT_ALIGNMENT = 8  # of a rank's width, for torch's grouped matmul


def shard(model: Any, attentions: Mapping[nn.Module, AttentionSpec], tp: RankGroup) -> list[nn.Module]:
    """Cuts weights down to this rank's part. Returns the modules whose outputs are now partial sums."""
    if tp.size == 1:
        return []
    decoder, partial = model.get_decoder(), list[nn.Module]()
    plan = model.config.get_text_config().base_model_tp_plan or {}
    for name, module in decoder.named_modules():
        pattern = re.sub(r"\b\d+\b", "*", name)
        styles = {
            child: plan.get(f"{pattern}.{own}")
            for own, child in module.named_modules()
            if isinstance(child, nn.Linear)
        }
        if _divides(module, styles, attentions.get(module), tp.size):
            partial += [linear for linear, style in styles.items() if _shard_linear(linear, style, tp)]
        elif _has_plain_experts(module, tp.size):
            _shard_experts(module, tp)
            partial.append(module)
    return partial


def sum_outputs(modules: Iterable[nn.Module], tp: RankGroup) -> None:
    for module in modules:
        module.register_forward_hook(lambda _, __, output: tp.all_reduce(output.contiguous()))


def _divides(
    module: nn.Module, styles: Mapping[nn.Linear, Any], spec: AttentionSpec | None, ranks: int
) -> bool:
    """Whether it is an attention or an MLP in which nothing but the last matmul mixes the ranks' values."""
    last = [linear for linear, style in styles.items() if style == "rowwise"]
    first = [linear for linear, style in styles.items() if style == "colwise"]
    if len(last) != 1 or not first or len(first) + 1 != len(styles) or last[0] not in module.children():
        return False
    matrices = {weight for linear in styles for weight in linear.parameters()}
    largest_other = max((each.numel() for each in module.parameters() if each not in matrices), default=0)
    if spec:  # a norm of each head may stay, but not one across heads
        return spec.num_kv_heads % ranks == 0 and largest_other <= spec.head_dim
    inner = last[0].in_features
    return largest_other <= 1 and inner % ranks == 0 and all(each.out_features == inner for each in first)


def _shard_linear(linear: nn.Linear, style: object, tp: RankGroup) -> bool:
    """Returns whether its output is a partial sum, to which only the first rank adds the bias."""
    by_inputs = style == "rowwise"
    linear.weight.data = _part(linear.weight, int(by_inputs), tp)
    linear.out_features, linear.in_features = linear.weight.shape
    if linear.bias is not None and not by_inputs:
        linear.bias.data = _part(linear.bias, 0, tp)
    elif tp.rank:
        linear.register_parameter("bias", None)
    return by_inputs


def _has_plain_experts(module: Any, ranks: int) -> bool:
    """As transformers stacks most: [experts, gate and value, hidden] and [experts, hidden, inner]."""
    stacks = dict(module.named_parameters())
    return (
        stacks.keys() == {"gate_up_proj", "down_proj"}
        and getattr(module, "is_concatenated", False)
        and not module.is_transposed
        and not getattr(module, "has_post_expert_norm", False)
        and module._apply_gate.__name__ == "_default_apply_gate"
        and stacks["down_proj"].shape[2] % (ranks * EXPERT_ALIGNMENT) == 0
    )


def _shard_experts(experts: Any, tp: RankGroup) -> None:
    halves = experts.gate_up_proj.data.chunk(2, dim=1)
    experts.gate_up_proj.data = torch.cat([_part(half, 1, tp) for half in halves], dim=1)
    experts.down_proj.data = _part(experts.down_proj, 2, tp)


def _part(weight: Tensor, dim: int, tp: RankGroup) -> Tensor:
    return weight.data.chunk(tp.size, dim)[tp.rank]
