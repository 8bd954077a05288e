"""Running one step together with other ranks.

Which collectives a rank makes depends only on its lane's step and on `Lanes`, never on what it knows alone.
So one rank of each lane shapes the logits and samples, and tells the others the tokens: a grammar's mask that
is late, or a rounding that differs, cannot send them different ways.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton_runtime.engine.balancing import Balancer
from baton_runtime.engine.engine import Engine
from baton_runtime.engine.graphs import Size
from baton_runtime.engine.inputs import Arrays
from baton_runtime.engine.readout import Readout
from baton_runtime.engine.shaping import Shaped, Turn, costliest_turn
from baton_runtime.layers.attention.interface import Attend, AttentionBackend
from baton_runtime.layers.linear import Placement
from baton_runtime.models.decoder import Decoder
from baton_runtime.parallel.spread import Spread
from baton_runtime.scheduler.lanes import Lanes
from baton_runtime.scheduler.limits import Limits
from baton_runtime.scheduler.step import LAST_SAMPLED, Result, Step


class RankEngine(Engine):
    """Every rank launches every step, and an idle lane's is empty. A graph holds only the stage's layers."""

    def __init__(
        self,
        model: Decoder,
        at: Placement,
        attention: AttentionBackend,
        limits: Limits,
        hidden_size: int,
        samples: bool,
        balancer: Balancer | None = None,
    ) -> None:
        super().__init__(model, at.kernels, attention, limits, at.device, samples)
        self._groups = groups = at.groups
        self._dispatcher, self.balancer = at.dispatcher, balancer
        most = limits.chunk_tokens + limits.max_running
        self._received = at.empty(most if groups.earlier else 0, hidden_size).zero_()
        self._zero = torch.zeros(1, dtype=torch.int32, device=at.device)
        # An idle lane computes a token on the scratch page, so that no kernel or collective is ever empty.
        self._stand_in = partial(Step, [limits.max_running], [1], [1], [0], decodes=1)

    @torch.inference_mode()
    def launch(self, step: Step, lanes: Lanes | None = None) -> Callable[[], Result]:
        """The result is empty unless this rank `reports`. Once it is in, the whole lane has stored its KV."""
        lanes, topology = lanes or Lanes.of([step]), self._groups.topology
        assert len(lanes.tokens) == topology.lanes and lanes.tokens[topology.lane] == len(step.tokens)
        assert topology.stages == 1 or LAST_SAMPLED not in step.tokens, "that token is on the last stage"
        if self.balancer:
            self.balancer.before_step()
        return self._launch(step, lanes, self._fit(step, lanes), rehearsing=False)

    def _fit(self, step: Step, lanes: Lanes) -> Size | None:
        if not self._ladder or step.scored:
            return None
        if len(lanes.tokens) == 1:
            return self._ladder.fit(step)
        return self._ladder.fit_decodes(max(lanes.tokens)) if lanes.only_decodes else None

    def _launch(self, step: Step, lanes: Lanes, size: Size | None, rehearsing: bool) -> Callable[[], Result]:
        groups, tokens = self._groups, len(step.tokens)
        due = self.shaping.due(step) if groups.reports else {}
        arrays, attend = self._prepare(step if tokens or size else self._stand_in(rests=step.rests), size)
        if groups.earlier:
            self._received[tokens : len(arrays.tokens)] = 0  # or padding would grow from step to step
            if tokens:
                groups.earlier.receive(self._received[:tokens])
        if size:
            graph, outputs = self._graph_for(step, size)
            self._dispatcher.settle()
            graph.replay()
            (hidden,) = outputs
            self.graph_steps += 1
        else:
            spread = Spread(groups, [max(1, count) for count in lanes.tokens])
            real = arrays.sequences.query_starts[-1:] if tokens else self._zero
            wanted = None if step.scored else self._wanted(arrays, step.decodes < len(step.rows))
            hidden = self._layers(arrays, attend, wanted, real, spread)
        if tokens and not groups.later:
            return self._conclude(step, hidden, arrays, None if rehearsing else due)
        if tokens and groups.later:
            groups.later.send(hidden[:tokens])
        return self._report(self._zero[:0], Turn(), Readout())

    def _conclude(
        self, step: Step, hidden: Tensor, arrays: Arrays[Tensor], due: dict[int, Shaped] | None
    ) -> Callable[[], Result]:
        """Tokens are summed and not broadcast, so that the rank that reports hears from all the others.

        `due` is None in a rehearsal.
        """
        lane, turn, readout = self._groups.lane, Turn(), Readout()
        if step.scored:
            hidden = self._score(step, hidden, arrays, readout)
        self._check_keys(step, arrays, readout)
        if not self._samples:
            lane.sum(self._zero)
            return self._report(self._zero[:0], turn, readout)
        logits = self._logits(hidden)
        if not self._groups.reports:
            self._last_sampled[arrays.rows] = lane.sum(torch.zeros_like(arrays.rows))
            return self._report(self._zero[:0], turn, Readout())
        if due is None:
            self._draw(logits, arrays)
            shaped = costliest_turn(len(step.rows), self.limits.vocab_size)
        else:
            shaped = turn = self.shaping.take_turn(due)
        sampled = lane.sum(self._sample_shaped(hidden, logits, arrays, shaped, readout))
        return self._report(sampled[: len(step.rows)], turn, readout)

    def _wanted(self, arrays: Arrays[Tensor], extends: bool) -> Tensor | None:
        return None if self._groups.later else super()._wanted(arrays, extends)

    def _layers(
        self, arrays: Arrays[Tensor], attend: Attend, wanted: Tensor | None, real: Tensor, spread: Spread
    ) -> Tensor:
        """With several lanes, all tokens go through the last layer: `Lanes` does not say which are wanted."""
        x = self._received[: len(arrays.tokens)] if self._groups.earlier else self._embed(arrays)
        early = wanted if self._groups.topology.lanes == 1 else None
        hidden = self._decode(x, self._batch(arrays, attend, early, real, spread), arrays)
        return hidden if early is wanted else hidden[wanted]

    def _run(self, arrays: Arrays[Tensor], attend: Attend, size: Size) -> tuple[Tensor, ...]:
        spread = Spread(self._groups, [size.tokens] * self._groups.topology.lanes)
        wanted, real = self._wanted(arrays, size.extends), arrays.sequences.query_starts[-1:]
        return (self._layers(arrays, attend, wanted, real, spread),)

    def _rehearse(self, step: Step) -> None:
        lanes = Lanes.of([step] * self._groups.topology.lanes)
        self._launch(step, lanes, None, rehearsing=True)()
