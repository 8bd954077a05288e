"""The DeepEP dispatcher (`--moe-a2a-backend deepep`), in the normal mode, the low-latency mode, or both."""

from types import ModuleType
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels
from baton_runtime.kernels.moe.reference import NO_EXPERT, Routing
from baton_runtime.layers.moe.dispatchers.all_to_all import AllToAllDispatcher
from baton_runtime.layers.moe.dispatchers.deepep_limits import NODE, DeepEPModes
from baton_runtime.layers.moe.dispatchers.interface import RunExperts, summed
from baton_runtime.parallel.groups import ParallelGroups, RankGroup

HANDSHAKE_BYTES = 1024


class DeepEPDispatcher(AllToAllDispatcher):
    """A call that fits the low-latency cap uses that mode. A larger one uses the normal mode or, without
    that, several rounds. All ranks know the largest rank's rows, so they choose alike."""

    def __init__(
        self,
        slots: int,
        kernels: DispatchKernels,
        groups: ParallelGroups,
        fp8: bool,
        library: ModuleType,
        modes: DeepEPModes,
        hidden: int,
        device: torch.device,
    ) -> None:
        super().__init__(slots, kernels, groups, fp8)
        self._normal, self._cap = modes
        self._hidden, self._dirty = hidden, False
        self.graph_rows = self._cap * groups.attn_tp.size
        # What may arrive, in bfloat16, and as much again for each stage of the experts' work on it.
        self.graph_bytes = 4 * slots * self._cap * hidden * 2 if groups.tp.capturable else 0
        self._buffer = self._connect(library.Buffer, device)

    def exchange(self, x: Tensor, routing: Routing, most: int, experts: RunExperts) -> Tensor:
        if most > self._cap and self._normal:
            return self._exchange_normal(*_never_empty(x, routing), experts)[: len(x)]
        self.before_replay()
        rounds = []
        for start in range(0, most, self._cap):
            some, bound = slice(start, start + self._cap), min(self._cap, most - start)
            rounds.append(
                self._exchange_low_latency(*_never_empty(x[some], routing.of(some)), bound, experts)
            )
        return (rounds[0] if len(rounds) == 1 else torch.cat(rounds))[: len(x)]

    def before_replay(self) -> None:
        """The normal mode overwrites flags that the low-latency mode needs to be zero."""
        if self._dirty and self._cap:
            self._buffer.clean_low_latency_buffer(self._cap, self._hidden, self.slots)
        self._dirty = False

    def arrivals(self, rows: int, top_k: int) -> list[tuple[int, int]]:
        normal = super().arrivals(rows, top_k) if self._normal else []
        return normal + ([(self._most_pairs(self._cap, top_k), 1)] if self._cap else [])

    def _exchange_normal(self, x: Tensor, routing: Routing, experts: RunExperts) -> Tensor:
        """A token arrives once at a rank, with its indices among that rank's slots. Combining only sums."""
        buffer, self._dirty = self._buffer, True
        if self._tp.size <= NODE:  # there DeepEP waits for late ranks with the GIL, which stops heartbeats
            self._tp.barrier()
        by_rank, by_node, by_slot, is_for_rank, _ = buffer.get_dispatch_layout(routing.experts, self.slots)
        rows, local_slots, weights, _, handle, _ = buffer.dispatch(
            self.kernels.compress(x) if self.fp8 else x,
            num_tokens_per_rank=by_rank,
            num_tokens_per_rdma_rank=by_node,
            is_token_in_rank=is_for_rank,
            num_tokens_per_expert=by_slot,
            topk_idx=routing.experts,
            topk_weights=routing.weights,
        )
        if self.fp8:
            rows = self.kernels.expand(rows[0], rows[1], x.dtype)
        sums: Tensor = buffer.combine(summed(experts, rows, Routing(local_slots.int(), weights)), handle)[0]
        return sums

    def _exchange_low_latency(self, x: Tensor, routing: Routing, most: int, experts: RunExperts) -> Tensor:
        """A token arrives once for each slot, in that slot's buffer. Combining applies the weights."""
        buffer, pairs = self._buffer, self._most_pairs(most, routing.experts.shape[1])
        packed, counts, handle, _, _ = buffer.low_latency_dispatch(
            x, routing.experts, self._cap, self.slots, use_fp8=self.fp8
        )
        packed, scales = packed if self.fp8 else (packed, None)
        shape = packed.shape
        rows, local_slots, results = self.kernels.unpack(packed, scales, counts, pairs, x.dtype)
        del packed  # each of these may take a gigabyte
        experts(rows, Routing(local_slots, torch.ones_like(local_slots, dtype=torch.float32)))(results)
        del rows
        self.kernels.pack(results, counts, packed := x.new_empty(shape))
        sums: Tensor = buffer.low_latency_combine(packed, *routing, handle)[0]
        return sums

    def _most_pairs(self, rows: int, top_k: int) -> int:
        """That can arrive here, if each rank sends `rows` tokens."""
        return self._tp.size * rows * min(top_k, self._each)

    def _connect(self, buffer: Any, device: torch.device) -> Any:
        ranks, width, nvlink, rdma = self._tp.size, self._hidden * 2, 0, 0
        if self._normal:
            configs = buffer.get_dispatch_config(ranks), buffer.get_combine_config(ranks)
            nvlink = max(config.get_nvl_buffer_size_hint(width, ranks) for config in configs)
            rdma = max(config.get_rdma_buffer_size_hint(width, ranks) for config in configs)
        if self._cap:
            rdma = max(
                rdma, buffer.get_low_latency_rdma_size_hint(self._cap, self._hidden, ranks, self.slots)
            )
        return buffer(
            None,
            nvlink,
            rdma,
            low_latency_mode=bool(self._cap),
            # One mode needs a queue pair for each slot, and the other one for each processor that it uses.
            num_qps_per_rank=max(self._each, buffer.num_sms if self._normal else 0),
            explicitly_destroy=True,  # or an exiting process would wait for ranks that may be dead
            comm=_DeepEPCommunicator(self._tp, device),
        )


def _never_empty(x: Tensor, routing: Routing) -> tuple[Tensor, Routing]:
    """As DeepEP takes them: with int64 slots, and with a row of no expert in place of none."""
    slots, weights = routing.experts.long(), routing.weights
    if len(x):
        return x, Routing(slots, weights)
    row = (0, 0, 0, 1)
    return F.pad(x, row), Routing(F.pad(slots, row, value=NO_EXPERT), F.pad(weights, row))


class _DeepEPCommunicator:
    """What DeepEP uses of an MPI communicator. Given a process group, it would unpickle what others send."""

    def __init__(self, group: RankGroup, device: torch.device) -> None:
        self._group, self._device = group, device

    def Get_rank(self) -> int:
        return self._group.rank

    def Get_size(self) -> int:
        return self._group.size

    def allgather(self, value: int | bytearray | None) -> list[int | bytearray | None]:
        text = bytearray(msgspec.json.encode(value).ljust(HANDSHAKE_BYTES))
        assert len(text) == HANDSHAKE_BYTES
        texts = self._group.all_gather(torch.frombuffer(text, dtype=torch.uint8).to(self._device)[None])
        decode = msgspec.json.Decoder(int | bytearray | None).decode
        return [decode(bytes(each)) for each in texts.tolist()]
