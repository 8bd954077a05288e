"""`ScheduledBatch` and `ModelRunnerOutput`: the model runner's input and output."""

from msgspec import Struct, field

from baton_runtime.protocol.images import Image
from baton_runtime.protocol.messages import Failure, Logprob, SamplingParams

# In a batch, it stands for the token that the same row sampled last, which may not have left the device yet.
LAST_SAMPLED = -1
# In an output: the sequence got no token, because its grammar's mask was not ready. After an ordinary batch
# its KV is written all the same, and the runner keeps the row's hidden state.
NO_TOKEN = -2
# In a batch: the position is computed already, so sample from the hidden state that the runner kept. Such an
# entry writes no cache. Neither does LAST_SAMPLED after NO_TOKEN, which gets NO_TOKEN again.
SAMPLE_ONLY = -4

# A sequence's index, the sum of the `shift`s of the images that it is past, and those that it computes now.
MultimodalInput = tuple[int, int, list[Image]]


class Verification(Struct):
    """Makes a batch verify `depth` draft tokens after each sequence's one token.

    A sequence starts where its row's last such batch got to, and `ends` only bounds it. The output's tokens
    are every sequence's first, then every second, and so on, with NO_TOKEN after a sequence's last.

    What such a batch writes to the cache is tentative: a sequence keeps one position for each token it got.
    """

    depth: int
    # A row that starts elsewhere, its position, and those tokens just before it that the device lacks.
    starts: list[tuple[int, int, list[int]]] = field(default_factory=list)
    processed: list[int] = field(default_factory=list)  # the indices of the sequences with logits processors
    backfill: "ScheduledBatch | None" = None  # positions that the drafter alone computes first


class ScheduledBatch(Struct):
    """One DP rank's part of a step. Sequence i computes `counts[i]` positions of `rows[i]`, up to `ends[i]`.

    `counts` are the query lengths, and `ends` the sequence lengths.
    The first `decodes` sequences have one position each. The model runner keeps each row's pages and
    parameters, so a batch lists only what is new. `counts` and `ends` are vLLM's query and sequence lengths.
    """

    rows: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # of all sequences, one after another
    decodes: int = 0
    # A row, a cache group, an entry of that page table, and the pages from there on.
    new_pages: list[tuple[int, int, int, list[int]]] = field(default_factory=list)
    new_rows: list[tuple[int, int]] = field(default_factory=list)  # each new request's row and variant
    new_params: list[tuple[int, SamplingParams]] = field(default_factory=list)
    # Rows that no longer need logits processors, and those that newly do, with their prompt and output.
    ended_processors: list[int] = field(default_factory=list)
    new_processors: list[tuple[int, SamplingParams, list[int], list[int]]] = field(default_factory=list)
    # A sequence's index, the number of alternatives to report, and the tokens that follow its positions.
    prompt_logprobs: list[tuple[int, int, list[int]]] = field(default_factory=list)
    mm_inputs: list[MultimodalInput] = field(default_factory=list)  # of the sequences that have images
    verification: Verification | None = None
    skips_drafter: bool = False  # the batch only decodes, and the drafter does not compute its KV
    # A row, its state slot, and the slot and position of its next snapshot. Position 0 is no snapshot.
    new_states: list[tuple[int, int, int, int]] = field(default_factory=list)
    # A sequence's index, and the snapshot's slot or NO_STATE that it starts from in place of its own slot.
    state_sources: list[tuple[int, int]] = field(default_factory=list)
    # A slot of the adapter pool and its new adapter's id, or "" to empty it. They apply in order, before the
    # forward pass. Every DP rank's batch has the same, even an empty one.
    new_adapters: list[tuple[int, str]] = field(default_factory=list)
    adapted: bool = False  # some row has an adapter


class ExtraOutput(Struct):
    """What a sequence got beside its tokens."""

    logprobs: list[Logprob] = field(default_factory=list)  # of the tokens that were sampled
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    embedding: bytes | None = None
    failure: Failure | None = None  # the request cannot go on, and this batch's KV of it must not be cached


class ModelRunnerOutput(Struct):
    tokens: list[int]  # one for each sequence of the batch, if the runner samples
    extras: dict[int, ExtraOutput] = field(default_factory=dict)  # by the sequence's index
