"""The comparison of an MLA backend with its torch reference."""

from baton_runtime.layers.attention.interface import AttentionShape
from baton_runtime.layers.attention.reference_mla import TorchMLA
from baton_runtime.layers.attention.triton_mla import TritonAbsorbed, TritonMLA
from tests.support.kernels.compare import DEVICE, DTYPE, assert_close, exact, metadata_of, random


def assert_attends_like_torch(
    heads, widths, page_size, chunk, counts, lengths, padding=0, kernel=TritonAbsorbed, stored=DTYPE
):
    shape = AttentionShape(
        heads, 1, widths.nope + widths.rotary, page_size, len(counts) + padding, chunk, 0.09, mla=widths
    )
    given, metadata, tokens = (
        (shape, widths, DTYPE, DEVICE),
        metadata_of(counts, lengths, page_size, padding),
        sum(counts),
    )
    q = random(metadata.tokens, heads + 3, shape.width, scale=2)[:, :heads]
    cache = random(len(metadata.host.pages), page_size, 1, widths.rank + widths.rotary).to(stored)
    expansion = random(heads, widths.nope + widths.value, widths.rank, scale=widths.rank**-0.5)
    theirs = TorchMLA(shape, widths).plan(metadata)(exact(q), exact(cache), exact(expansion))
    ours = TritonMLA(*given, kernel(shape, DTYPE, DEVICE)).plan(metadata)(q, cache, expansion)
    assert_close(
        ours[:tokens], theirs[:tokens], looser=2
    )  # either form rounds once more than other attention
