"""The plain description of one forward pass, and of what came of it."""

from msgspec import Struct, field

from baton_runtime.protocol.images import Image
from baton_runtime.protocol.messages import Failure, Logprob, SamplingParams

# Stands for the token that the same row sampled last, which may not have left the device yet.
LAST_SAMPLED = -1
# In a result: the sequence sits this step out, so its last position must be computed again.
NO_TOKEN = -2

# A sequence's index, the sum of the `shift`s of the images that it is past, and those that it computes now.
MultimodalInput = tuple[int, int, list[Image]]


class Verification(Struct):
    """Makes a step verify `depth` drafts after each sequence's one token.

    A sequence starts where its row's last such step got to, and `ends` only bounds it. The result's tokens
    are every sequence's first, then every second, and so on, with NO_TOKEN after a sequence's last. One that
    sits the step out has none, and stays where it is.
    """

    depth: int
    # A row that starts elsewhere, its position, and those tokens just before it that the device lacks.
    starts: list[tuple[int, int, list[int]]] = field(default_factory=list)
    shaped: list[int] = field(default_factory=list)  # the sequences' indices
    catch_up: "ScheduledBatch | None" = None  # positions that the drafter alone computes first


class ScheduledBatch(Struct):
    """Sequence i computes `counts[i]` positions of row `rows[i]`, up to but excluding `ends[i]`.

    The first `decodes` sequences have one position each. An engine keeps each row's pages and parameters, so
    a step lists only what is new.
    """

    rows: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # of all sequences, one after another
    decodes: int = 0
    new_pages: list[tuple[int, int, list[int]]] = field(default_factory=list)  # row, first index, pages
    new_params: list[tuple[int, SamplingParams]] = field(default_factory=list)
    variants: list[tuple[int, int]] = field(default_factory=list)  # the row of each new request that has one
    # Rows that no longer hold a `Request.shaped`, and those that newly do, with its prompt and output.
    unshaped: list[int] = field(default_factory=list)
    shaped: list[tuple[int, SamplingParams, list[int], list[int]]] = field(default_factory=list)
    # A sequence's index, the number of alternatives to report, and the tokens that follow its positions.
    scored: list[tuple[int, int, list[int]]] = field(default_factory=list)
    mm_inputs: list[MultimodalInput] = field(default_factory=list)  # of the sequences that have images
    chain: Verification | None = None
    skips_drafter: bool = False  # the drafter leaves this step out, which only decodes


class ExtraOutput(Struct):
    scores: list[Logprob] = field(default_factory=list)  # of the tokens that the step sampled
    prompt_scores: list[Logprob] = field(default_factory=list)
    embedding: bytes | None = None
    failure: Failure | None = None  # the request cannot go on, and the step's KV of it must not be cached


class ModelRunnerOutput(Struct):
    tokens: list[int]  # one for each sequence of the step, if the engine samples
    extras: dict[int, ExtraOutput] = field(default_factory=dict)  # by the sequence's index
