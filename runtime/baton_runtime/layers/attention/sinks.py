"""Attention sinks: a learned score for each head, which takes a share of the softmax and adds no value."""

from collections.abc import Iterator

from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.weight_shards import LoadableModule, WeightShard
from baton_runtime.parallel.groups import Shard


class Sinks(LoadableModule):
    def __init__(self, name: str, heads: Shard, ctx: BuildContext) -> None:
        super().__init__()
        self._name, self._heads = name, heads
        self.scores = ctx.empty(heads.size).float()

    def weight_shards(self) -> Iterator[WeightShard]:
        yield WeightShard(self._name, self.scores, (self._heads.whole,), (self._heads.span,))
