"""A forward pass without weights, which shows how each of a model's layers attends."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.config import Config
from baton_runtime.models.fallback.skeleton import SplitModel, refusal, refusing_errors, use_attention

NAME = "baton_trace"
TOKENS = 7  # unlike any number of heads that a model could confuse it with
MASK_POSITIONS = 1 << 16  # over which a mask is compared with a causal one
# What attention functions are given and need not heed: the mask says the same as the last two.
IGNORED = ("position_ids", "cache_position", "dropout", "use_cache", "sliding_window", "is_causal")
ARGUMENTS = {"position_bias": "a position bias"}


class AttentionCall(NamedTuple):
    module: nn.Module
    spec: AttentionSpec
    keys: Tensor
    values: Tensor


class Trace(NamedTuple):
    calls: list[AttentionCall]
    hidden_size: int
    vocab_size: int
    reads_values: bool  # the host branches on a tensor, which a CUDA graph cannot


class _MadeUpValues(TorchDispatchMode):
    """Tensors without memory have no values, so code that reads some is told that all are zero."""

    was_asked = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten, kwargs = torch.ops.aten, kwargs or {}
        made_up: Any = None
        if args and isinstance(x := args[0], Tensor) and x.is_meta:
            if op is aten._local_scalar_dense.default:
                made_up = torch.zeros((), dtype=x.dtype).item()
            elif op is aten.nonzero.default:
                made_up = x.new_empty((0, x.dim()), dtype=torch.int64)
            elif op is aten._to_copy.default and kwargs.get("device", x.device) != x.device:
                made_up = torch.zeros(x.shape, dtype=kwargs.get("dtype", x.dtype))
        self.was_asked |= made_up is not None
        return op(*args, **kwargs) if made_up is None else made_up


class _Recorder:
    def __init__(self, raw: Config) -> None:
        self._raw, self.calls = raw, list[AttentionCall]()
        self._windows: list[tuple[Tensor, int]] = []  # of each mask that was made

    def mask(
        self, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: object
    ) -> Tensor:
        window = local_size or 0
        keys, zero = torch.arange(MASK_POSITIONS), torch.tensor(0)
        queries = torch.tensor([0, 1, window, window + 1, MASK_POSITIONS - 2])[:, None]
        expected = (keys <= queries) & (keys > queries - (window or MASK_POSITIONS))
        try:
            is_plain = torch.equal(mask_function(zero, zero, queries, keys).expand_as(expected), expected)
        except (RuntimeError, IndexError):  # it depends on the input
            is_plain = False
        if not is_plain:
            raise refusal(self._raw, "its mask is neither causal nor a sliding window")
        self._windows.append((mask := torch.empty(1, 1, TOKENS, TOKENS, device="meta"), window))
        return mask

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: object,
    ) -> tuple[Tensor, None]:
        for name, given in others.items():
            if name not in IGNORED and given is not None and given is not False:
                raise refusal(self._raw, f"its attention takes {ARGUMENTS.get(name, repr(name))}")
        window = next((window for mask, window in self._windows if _is_intact(attention_mask, mask)), None)
        if window is None:
            raise refusal(self._raw, "its attention has a mask of its own, as sparse attention and ALiBi do")
        (batch, heads, tokens, width), kv_heads = query.shape, key.shape[1]
        if (batch, tokens, key.shape[2], value.shape[1]) != (1, TOKENS, TOKENS, kv_heads):
            raise refusal(self._raw, "its attention does not have one query, key and value for each token")
        spec = AttentionSpec(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=max(width, value.shape[3]),
            rope=None,
            window=window,
            scale=float(scaling or width**-0.5),
            soft_cap=float(softcap or 0),
            sinks=s_aux is not None,
        )
        self.calls.append(AttentionCall(module, spec, key, value))
        return query.new_empty(1, tokens, heads, value.shape[3]), None


def _is_intact(given: Tensor | None, made: Tensor) -> bool:
    """Whether it is that mask or a view of all of it, and nothing has been written to it."""
    if given is None or not (given is made or given._base is made):
        return False
    return (given.shape, given.stride(), made._version) == (made.shape, made.stride(), 0)


_recorder: ContextVar[_Recorder] = ContextVar("recorder")
transformers.AttentionInterface.register(
    NAME, lambda *args, **kwargs: _recorder.get().attend(*args, **kwargs)
)
transformers.AttentionMaskInterface.register(NAME, lambda **kwargs: _recorder.get().mask(**kwargs))


@torch.no_grad()
def trace(raw: Config, model: nn.Module) -> Trace:
    """`model` is on the meta device, and is of no use afterwards."""
    recorder, values = _Recorder(raw), _MadeUpValues()  # type: ignore[no-untyped-call]
    tokens = torch.zeros(TOKENS, dtype=torch.int64, device="meta")
    use_attention(model, NAME)
    previous = _recorder.set(recorder)
    try:
        with refusing_errors(raw, "a trial pass"), values:
            split = SplitModel(model)
            hidden = split.decode(tokens, tokens, torch.ones_like(tokens))
            logits = split.logits(hidden)
    finally:
        _recorder.reset(previous)
    if len(logits) != TOKENS or logits.dim() != 2:
        raise refusal(raw, "it does not give one row of logits for each token")
    return Trace(recorder.calls, hidden.shape[1], logits.shape[1], values.was_asked)
