"""A step's input arrays, which reach the device in one copy."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Generic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.kernels.recurrent.operands import READ, STATE_COLUMNS
from baton_runtime.kernels.reference import SAMPLING_COLUMNS, SEED_LOW, TOP_K
from baton_runtime.kv_cache.states import NO_STATE
from baton_runtime.layers.attention.interface import Array, PagedSequences
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.protocol.variants import ADAPTER
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy


@dataclass(frozen=True, slots=True)
class InputArrays(Generic[Array]):
    tokens: Array  # [tokens]
    positions: Array  # [tokens]
    slots: tuple[Array, ...]  # by cache group: [tokens]
    rows: Array  # [sequences]
    sampling: Array  # [sequences, SAMPLING_COLUMNS]
    groups: tuple[PagedSequences[Array], ...]  # by cache group; they differ only in their pages
    variants: Array | None  # [tokens]: if the model has a choice of RoPE factors
    states: Array | None  # [sequences, STATE_COLUMNS], if the model has recurrent layers
    adapters: Array | None = None  # [tokens]: slots of the adapter pool, if the step is `adapted`

    @property
    def sequences(self) -> PagedSequences[Array]:
        return self.groups[0]


def _carve(
    buffer: Array, tokens: int, sequences: int, groups: int, has_variants: bool, has_states: bool
) -> InputArrays[Array]:
    """The layout depends on the two sizes alone, so a CUDA graph finds each step's arrays where it did."""
    offset = 0

    def take(count: int) -> Array:
        nonlocal offset
        start, offset = offset, offset + -(-count // 4) * 4  # kernels are compiled for 16-byte alignment
        return buffer[start : start + count]

    ids, positions, slots = take(tokens), take(tokens), tuple(take(tokens) for _ in range(groups))
    rows, sampling = take(sequences), take(sequences * SAMPLING_COLUMNS).reshape(sequences, SAMPLING_COLUMNS)
    query_starts, lengths, last_page_lengths = take(sequences + 1), take(sequences), take(sequences)
    page_starts = [take(sequences + 1) for _ in range(groups)]
    variants = take(tokens) if has_variants else None
    states = take(sequences * STATE_COLUMNS).reshape(sequences, STATE_COLUMNS) if has_states else None
    pages = buffer[offset:]  # of all groups, one after another
    tables = tuple(
        PagedSequences(query_starts, starts, lengths, last_page_lengths, pages) for starts in page_starts
    )
    return InputArrays(ids, positions, slots, rows, sampling, tables, variants, states)


def zero_state_slot(limits: EngineLimits) -> int:
    """The pool has two more state slots than the scheduler: one that padding writes, and this one."""
    return limits.states + 1


def scratch_state_slots(limits: EngineLimits) -> tuple[int, int, int, int]:
    """The row of `InputArrays.states` for a sequence that must change no request's state."""
    return zero_state_slot(limits), limits.states, limits.states, 0


class InputBatch:
    """Keeps each row's pages, state slots, variant and sampling parameters. One more row pads a step."""

    def __init__(self, limits: EngineLimits, scratch_page: int, device: torch.device) -> None:
        self._scratch_row = rows = limits.max_running
        self._page_size, self._groups = limits.page_size, len(limits.cache_kinds)
        self._scratch_slot = scratch_page * limits.page_size
        row_pages = -(-limits.context_length // limits.page_size)
        self._pages = list(np.full((self._groups, rows + 1, row_pages), scratch_page, np.int32))
        self._counting = np.arange(rows + 2, dtype=np.int32)
        self._row_starts = np.arange(rows + 1) * row_pages  # in a flattened page table
        self._sampling = np.zeros((rows + 1, SAMPLING_COLUMNS), np.int32)
        self._variants, self._has_long_rope = np.zeros(rows + 1, np.int32), bool(limits.rope_switch)
        self._zero_state, unused = zero_state_slot(limits), scratch_state_slots(limits)
        self._states = np.array([unused] * (rows + 1), np.int32) if limits.states else None
        tokens, columns = limits.chunk_tokens + rows, SAMPLING_COLUMNS + STATE_COLUMNS + 4
        size = 3 * tokens + rows * columns + self._groups * (tokens + rows * (1 + row_pages) + 64)
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        # Apart from the rest, so that a step without adapters copies nothing for them.
        self._host_adapters = torch.zeros(tokens, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device_adapters = self._host_adapters.to(device)
        self._arrays = lru_cache(maxsize=256)(self._carve_both)

    def upload(
        self, step: ScheduledBatch, padded_tokens: int, padded_sequences: int
    ) -> tuple[InputArrays[NDArray[np.int32]], InputArrays[Tensor]]:
        """The last upload must have reached the device, because this one reuses its memory."""
        for row, group, first, pages in step.new_pages:
            self._pages[group][row, first : first + len(pages)] = pages
        for row, params in step.new_params:
            self._set_params(row, params)
        for row, variant in step.new_rows:
            self._variants[row] = variant
        host, device = self._arrays(padded_tokens, padded_sequences)
        sequences, rows, size = host.sequences, host.rows, self._page_size
        tokens, padding = len(step.tokens), padded_sequences - len(step.rows)
        rows[:] = step.rows + [self._scratch_row] * padding
        self._sampling.take(rows, 0, host.sampling, "clip")
        sequences.lengths[:] = step.ends + [1] * padding
        last_positions = sequences.lengths - 1
        last_entries, last_offsets = np.divmod(last_positions, size)
        np.add(last_offsets, 1, out=sequences.last_page_lengths)

        if tokens == len(step.rows):  # a small model's decodes wait for the host, so they take few calls
            np.minimum(self._counting[: padded_sequences + 1], tokens, out=sequences.query_starts)
            positions, token_rows = last_positions[:tokens], rows[:tokens]
            entries, offsets = last_entries[:tokens], last_offsets[:tokens]
        else:
            counts = np.array(step.counts + [0] * padding)
            sequences.query_starts[0], sequences.query_starts[1:] = 0, counts.cumsum()
            positions = np.arange(tokens) + (sequences.lengths - sequences.query_starts[1:]).repeat(counts)
            token_rows, (entries, offsets) = rows.repeat(counts), np.divmod(positions, size)
        host.tokens[:tokens], host.positions[:tokens] = step.tokens, positions
        if tokens < padded_tokens:
            host.tokens[tokens:] = host.positions[tokens:] = 0
            for slots in host.slots:
                slots[tokens:] = self._scratch_slot
        if host.variants is not None:
            host.variants[:tokens], host.variants[tokens:] = self._variants[token_rows], 0
        if step.adapted:
            device = replace(device, adapters=self._upload_adapters(token_rows, padded_tokens))
        if self._states is not None and host.states is not None:
            for row, slot, snapshot, snapshot_at in step.new_states:
                self._states[row] = slot, slot, snapshot, snapshot_at
            self._states.take(rows, 0, host.states, "clip")
            for index, source in step.state_sources:
                host.states[index, READ] = self._zero_state if source == NO_STATE else source

        held, page_starts = last_entries + 1, sequences.page_starts
        page_starts[0], page_starts[1:] = 0, held.cumsum()
        each, used = int(page_starts[-1]), 0
        indices = (self._row_starts[rows] - page_starts[:-1]).repeat(held) + np.arange(each)
        # An entry that a window has freed is stale, and no attention backend reads it.
        for table, slots, paged in zip(self._pages, host.slots, host.groups, strict=True):
            slots[:tokens] = table[token_rows, entries] * size + offsets
            if used:
                np.add(page_starts, used, out=paged.page_starts)
            table.take(indices, None, sequences.pages[used : used + each], "clip")
            used += each
        if self._device is not self._host:
            end = len(self._host) - len(sequences.pages) + used
            self._device[:end].copy_(self._host[:end], non_blocking=True)
        return host, device

    def _upload_adapters(self, token_rows: NDArray[np.int32], padded_tokens: int) -> Tensor:
        host, device = self._host_adapters[:padded_tokens], self._device_adapters[:padded_tokens]
        slots, tokens = host.numpy(), len(token_rows)
        slots[:tokens], slots[tokens:] = self._variants[token_rows] & ADAPTER, 0
        return device.copy_(host, non_blocking=True)

    def _set_params(self, row: int, params: SamplingParams) -> None:
        temperature = params.temperature if params.temperature >= MIN_TEMPERATURE else 0.0
        self._sampling[row, :TOP_K] = np.array([temperature, params.top_p], np.float32).view(np.int32)
        self._sampling[row, TOP_K] = params.top_k
        self._sampling[row, SEED_LOW:] = np.array([params.seed], "<i8").view("<i4")

    def _carve_both(
        self, tokens: int, sequences: int
    ) -> tuple[InputArrays[NDArray[np.int32]], InputArrays[Tensor]]:
        sizes = tokens, sequences, self._groups, self._has_long_rope, self._states is not None
        return _carve(self._host.numpy(), *sizes), _carve(self._device, *sizes)
