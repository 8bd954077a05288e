"""The linear layer: merged, sharded by rows or columns, perhaps quantized, and with LoRA updates."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from torch import Tensor

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.token_adapters import TokenAdapters
from baton_runtime.layers.weight_shards import LoadableModule, WeightShard
from baton_runtime.parallel.groups import Shard


class Linear(LoadableModule):
    """One matmul for several of the checkpoint's matrices, stacked by output. `parts` has their heights.

    A rank may hold a shard of each height, or of the inputs. In the second case the caller sums the ranks'
    results, so only the first rank has the bias. If not `quantized`, the weight is always an ordinary tensor.
    `merged` names the matrix that has all the parts, if the checkpoint stacks them too. With `lora`, adapters
    may change the layer, and the caller must pass each token's adapter.

    A part may be several runs of its matrix's rows, which are then loaded in that order.
    """

    def __init__(
        self,
        parts: Mapping[str, int | Shard | Sequence[Shard]],
        inputs: int | Shard,
        ctx: BuildContext,
        bias: bool = False,
        quantized: bool = True,
        merged: str | None = None,
        lora: bool = False,
    ) -> None:
        super().__init__()
        own = [(name, _as_runs(height)) for name, height in parts.items()]
        if merged:
            own = [(merged, [rows]) for rows in stacked([rows for _, (rows,) in own])]
        self.rows = [(name, rows) for name, runs in own for rows in runs]
        (self.columns,) = _as_runs(inputs)
        self.heights = [rows.size for _, rows in self.rows]
        scheme = ctx.scheme([name for name, _ in own]) if quantized else None
        self.weight = ctx.matrix(scheme, self.heights, self.columns.size)
        self._matmul = ctx.kernels.linear_for(self.weight)
        self._kernels = ctx.kernels
        self.lora_parts = own if lora else []  # each matrix's name, and the runs of its rows
        self.bias = ctx.empty(len(self.weight)) if bias and not self.columns.start else None

    @property
    def lora_heights(self) -> list[int]:
        return [sum(rows.size for rows in runs) for _, runs in self.lora_parts]

    def weight_shards(self) -> Iterator[WeightShard]:
        columns = self.columns
        for (name, rows), view in zip(self.rows, self.weight.split(self.heights), strict=True):
            yield WeightShard(f"{name}.weight", view, (rows.whole, columns.whole), (rows.span, columns.span))
        if self.bias is not None:
            for (name, rows), view in zip(self.rows, self.bias.split(self.heights), strict=True):
                yield WeightShard(f"{name}.bias", view, (rows.whole,), (rows.span,))

    def forward(
        self,
        x: Tensor,
        norm: NormWeights | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
        adapters: TokenAdapters | None = None,
    ) -> Tensor:
        """x: [tokens, inputs]. `adapters` is as in `ForwardBatch`, and the rest as in `Kernels.linear`."""
        if adapters is None:
            return self._matmul(x, self.weight, self.bias, norm=norm, gated=gated, add_to=add_to)
        if norm:
            x = self._kernels.rms_norm(x, norm)
        base = self._matmul(x, self.weight, self.bias, add_to=add_to)
        return self._kernels.add_low_rank(base, x, adapters.updates[self], adapters.slots, gated)


def stacked(shards: list[Shard]) -> list[Shard]:
    """The same shards, of one matrix that has their whole matrices one above the other."""
    *tops, whole = accumulate((shard.whole for shard in shards), initial=0)
    return [
        Shard(whole, top + shard.start, top + shard.stop) for top, shard in zip(tops, shards, strict=True)
    ]


def _as_runs(size: int | Shard | Sequence[Shard]) -> Sequence[Shard]:
    return [size] if isinstance(size, Shard) else [Shard.of(size)] if isinstance(size, int) else size
