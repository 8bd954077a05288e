"""What Baton uses of DeepEP 1.2.1's `Buffer`, on any device, with the assertions of its source.

It takes the whole replica for its group. tests/gpu/test_deepep.py runs the same cases on the real one.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels


def _from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _packed(*tensors):
    """As bytes where they are FP8, which pickle and `cat` may not know."""
    assert all(tensor.is_contiguous() and len(tensor) == len(tensors[0]) for tensor in tensors)
    return [t.view(torch.uint8).clone() if t.itemsize == 1 else t.clone() for t in tensors]


class Buffer:
    num_sms = 20

    def __init__(self, group, nvlink, rdma, low_latency_mode, num_qps_per_rank, explicitly_destroy, comm):
        self._rank, self._ranks, self._dirty = comm.Get_rank(), comm.Get_size(), False
        self._nvlink, self._rdma, self._queues = nvlink, rdma, num_qps_per_rank
        assert group is None and low_latency_mode == (rdma > 0)
        assert comm.allgather(self._rank) == list(range(self._ranks))
        first, *others = comm.allgather(None if self._rank else bytearray(range(128)))
        assert isinstance(first, bytearray) and first == bytearray(range(128)) and not any(others)

    @staticmethod
    def get_dispatch_config(ranks):
        return SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 1, get_rdma_buffer_size_hint=lambda *_: 0)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(cap, hidden, ranks, slots):
        return cap * hidden * slots

    def get_dispatch_layout(self, topk_idx, slots):
        assert topk_idx.dtype == torch.int64 and slots % self._ranks == 0
        owners = topk_idx // (slots // self._ranks)
        goes = (owners[..., None] == torch.arange(self._ranks)).any(1)
        return goes.sum(0), None, torch.bincount(topk_idx[topk_idx >= 0], minlength=slots), goes, None

    def dispatch(self, x, *, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights, **_):
        assert self._nvlink and topk_weights.dtype == torch.float32
        self._dirty, each, fp8 = True, len(num_tokens_per_expert) // self._ranks, isinstance(x, tuple)
        sent = _from_all((is_token_in_rank, _packed(topk_idx, topk_weights, *(x if fp8 else [x]))))
        mine = [[part[goes[:, self._rank]] for part in parts] for goes, parts in sent]
        slots, weights, rows, *scales = map(torch.cat, zip(*mine, strict=True))
        here = slots // each == self._rank
        rows = (rows.view(torch.float8_e4m3fn), *scales) if fp8 else rows
        return rows, (slots % each).where(here, -1), weights * here, [], [goes for goes, _ in sent], None

    def combine(self, x, handle):
        assert x.dtype == torch.bfloat16 and x.is_contiguous()
        sums = torch.zeros(len(handle[self._rank]), x.shape[1])
        for rank, rows in enumerate(_from_all(x)):
            by_sender = rows.split([int(goes[:, rank].sum()) for goes in handle])
            sums[handle[self._rank][:, rank]] += by_sender[self._rank]
        return sums.to(x.dtype), None, None

    def clean_low_latency_buffer(self, cap, hidden, slots):
        assert _from_all("clean") == ["clean"] * self._ranks and self._rdma == cap * hidden * slots
        self._dirty = False

    def low_latency_dispatch(self, x, topk_idx, cap, slots, use_fp8):
        each = slots // self._ranks
        assert not self._dirty and len(x) <= cap and self._queues >= each
        assert x.dtype == torch.bfloat16 and topk_idx.dtype == torch.int64
        assert self._rdma == cap * x.shape[1] * slots
        sent = _from_all(_packed(x, topk_idx))
        rows, chosen = map(torch.cat, zip(*sent, strict=True))
        tokens = [(chosen == self._rank * each + place).any(1).nonzero()[:, 0] for place in range(each)]
        packed = x.new_full((each, cap * self._ranks, x.shape[1]), torch.nan)
        for room, some in zip(packed, tokens, strict=True):
            room[: len(some)] = rows[some]
        if use_fp8:
            values, scales = DispatchKernels().compress(packed.flatten(0, 1))
            packed = values.view_as(packed), scales.view(*packed.shape[:2], -1).mT.contiguous().mT
        first = sum(len(rows) for rows, _ in sent[: self._rank])
        return packed, torch.tensor(list(map(len, tokens))).int(), (tokens, first, cap), None, None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle):
        tokens, first, cap = handle
        assert x.shape[:2] == (len(tokens), cap * self._ranks) and x.dtype == torch.bfloat16
        assert topk_weights.dtype == torch.float32 and _packed(topk_idx, topk_weights)
        results = [(some, room[: len(some)].clone()) for some, room in zip(tokens, x, strict=True)]
        sums = torch.zeros(len(topk_idx), x.shape[2])
        for slot, (some, rows) in enumerate(pair for pairs in _from_all(results) for pair in pairs):
            mine = (first <= some) & (some < first + len(sums))
            sums[some[mine] - first] += rows[mine] * topk_weights[topk_idx == slot][:, None]
        return sums.to(x.dtype), None, None
