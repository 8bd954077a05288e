"""A row gets the same bits in any batch and from any kernel: on a GPU in bfloat16, or interpreted in float16.

The interpreter is given a tensor core's order of additions. So it shows the kernels' logic, but not that the
hardware keeps that order, and it cannot run the kernels for Hopper.
"""

import numpy as np
import pytest
import torch

from baton_runtime.kernels.moe.fused import FusedExpertKernels
from baton_runtime.kernels.moe.reference import ExpertWeights, Routing
from baton_runtime.kernels.moe.tiles import ExpertShape, fallback
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.attention import hopper
from baton_runtime.layers.attention.interface import (
    AttentionMetadata,
    AttentionShape,
    MLAShape,
    PagedSequences,
    SplitAttention,
)
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend
from baton_runtime.layers.attention.triton_mla import AbsorbedMLA
from baton_runtime.layers.attention.triton_verify import TritonVerify
from baton_runtime.layers.attention.verify import VerifyMetadata
from tests.support.kernels.compare import DEVICE, ON_GPU, add_like_tensor_cores, fused

# A row that sees no key of a part divides by zero, and is not stored.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DTYPE = torch.bfloat16 if ON_GPU else torch.float16
PAGE = 16


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    add_like_tensor_cores(monkeypatch)
    torch.manual_seed(0)


def random(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(DTYPE)


@pytest.mark.parametrize("parts", ["norm bias", "norm gated", "bias add_to"])
@pytest.mark.parametrize(("height", "inputs"), [(80, 264), *[(4112, 1024), (1000, 4104)] * ON_GPU])
def test_a_matmul(height, inputs, parts):
    tokens = 3000 if ON_GPU else 70
    x, weight, before = (
        random(tokens, inputs),
        random(height, inputs, scale=inputs**-0.5),
        random(tokens, height),
    )
    extras = {"norm": NormWeights(random(inputs), 1e-5), "bias": random(height), "gated": True}

    def multiply(count):
        given = extras | {"add_to": before[-count:].clone()}
        return fused.linear(x[-count:], weight, **{name: given[name] for name in parts.split()})

    whole = multiply(tokens)
    for count in (1, 7, 9, 30, *(60, 130, 250, 700) * ON_GPU):
        assert multiply(count).equal(whole[-count:]), count


def test_the_experts():
    shape = ExpertShape(16, 3, *((512, 384) if ON_GPU else (48, 32)), 0)
    kernels = FusedExpertKernels(fused, DEVICE, lambda tokens: fallback(shape, tokens, 2, 200 << 10))
    up, down = random(16, 2 * shape.width, shape.hidden), random(16, shape.hidden, shape.width)
    weights, tokens = ExpertWeights(up * shape.hidden**-0.5, down * shape.width**-0.5), 900 if ON_GPU else 50
    x, norm, router = (
        random(tokens, shape.hidden),
        NormWeights(random(shape.hidden), 1e-5),
        random(16, shape.hidden),
    )

    def run(count):
        normed, logits = kernels.score(x[:count], norm, router)
        shares, chosen = (logits / 30).topk(3)
        return kernels.run(normed, Routing(chosen.int(), shares), weights)(x[:count].clone())

    whole = run(tokens)
    for count in (1, 10, *(60, 300) * ON_GPU):
        assert run(count).equal(whole[:count]), count


def step(spans, table):
    """Each sequence computes the positions [begin, end) of the same tokens, in the pages `table`."""
    begins, ends = np.array(spans).T
    held = -(-ends // PAGE)
    arrays = (
        np.cumsum([0, *(ends - begins)]),
        np.cumsum([0, *held]),
        ends,
        ends,
        np.concatenate([table[:n] for n in held]),
    )
    host = PagedSequences(*(array.astype(np.int32) for array in arrays))
    device = PagedSequences(*(torch.from_numpy(array.astype(np.int32)).to(DEVICE) for array in arrays))
    decodes = int((ends - begins == 1).sum())
    return AttentionMetadata(host, device, decodes, len(spans) - decodes, int((ends - begins).sum()), False)


SMALL = {
    "grouped": {"heads": 4, "kv_heads": 2, "width": 16},
    "window": {"heads": 2, "kv_heads": 1, "width": 16, "window": 300, "cap": 5.0},
    "sinks": {"heads": 2, "kv_heads": 1, "width": 16, "sinks": True},
    "mla": {"heads": 2, "kv_heads": 1, "width": 32, "mla": MLAShape(32, 16, 16, 16)},
}
REAL = {
    "grouped": {"heads": 14, "kv_heads": 2, "width": 128},
    "window": {"heads": 8, "kv_heads": 2, "width": 64, "window": 300, "cap": 5.0},
    "sinks": {"heads": 16, "kv_heads": 2, "width": 64, "sinks": True},
    "sinks and a window": {"heads": 16, "kv_heads": 2, "width": 64, "window": 128, "sinks": True},
    "fp8": {"heads": 8, "kv_heads": 2, "width": 128, "fp8_kv": True},
    "wide": {"heads": 4, "kv_heads": 2, "width": 256},
    "mla": {"heads": 16, "kv_heads": 1, "width": 192, "mla": MLAShape(512, 128, 64, 128)},
}
KINDS = REAL if ON_GPU else SMALL


def attention_for(shape):
    if shape.mla:
        return AbsorbedMLA(shape, shape.mla, DTYPE, DEVICE)
    return SplitAttention(TritonExtend(shape, DTYPE, DEVICE), TritonDecode(shape, DTYPE, DEVICE))


def attention_case(kind, length):
    """float16 has few exponents, so its scores must lie close together."""
    shape = AttentionShape(page_size=PAGE, max_sequences=64, max_tokens=length, **KINDS[kind])
    pages = -(-length // PAGE)
    q = random(length, shape.heads, shape.width, scale=3 if ON_GPU else 0.7)
    cached = list(random(2, pages, PAGE, shape.kv_heads, shape.width))
    if shape.fp8_kv:
        cached = [each.to(torch.float8_e4m3fn) for each in cached]
    if shape.sinks:  # from far below the scores to far above
        cached.append(torch.linspace(*((-90, 130) if ON_GPU else (6, 8)), shape.heads, device=DEVICE))
    if mla := shape.mla:
        expansion = random(shape.heads, mla.nope + mla.value, mla.rank, scale=mla.rank**-0.5)
        cached = [random(pages, PAGE, 1, mla.rank + mla.rotary), expansion]
    return shape, q, cached, np.random.default_rng(0).permutation(pages)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_of_prompts_decodes_shared_prefixes_and_drafts(kind):
    length = 5000 if ON_GPU else 1330
    shape, q, cached, table = attention_case(kind, length)
    first, backend = 0 if ON_GPU else length - 60, attention_for(shape)
    whole = backend.plan(step([(first, length)], table))(q[first:], *cached)

    def assert_same(attend, positions, case):
        assert attend(q[positions], *cached).equal(whole[[each - first for each in positions]]), case

    cases = {
        "one decode": [(length - 1, length)],
        "decodes that share pages": [(length - n, length - n + 1) for n in range(1, 60, 2 if ON_GPU else 9)],
        "chunks": [(length - 9, length - 8), (length - 55, length - 48), (first + 3, first + 21)],
    }
    for case, spans in cases.items():
        assert_same(backend.plan(step(spans, table)), [n for span in spans for n in range(*span)], case)
    drafts = (
        torch.tensor([[length - 52], [length - 4]], dtype=torch.int32, device=DEVICE)
        + torch.arange(4, device=DEVICE).int()
    )
    verify = TritonVerify(shape, DTYPE, DEVICE)(VerifyMetadata(drafts, step([(0, length)] * 2, table).device))
    assert_same(verify, drafts.flatten().tolist(), "drafts")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [kind for kind in REAL if kind not in ("mla", "fp8")])
@pytest.mark.parametrize("trouble", ["none", "a late huge score", "a NaN after the last key"])
def test_the_kernels_for_hopper_give_the_bits_of_the_portable_one(kind, trouble, monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    shape, q, (keys, values, *sinks), table = attention_case(kind, 3003)
    if trouble == "a late huge score":
        keys[table[70], 3] *= 100
    elif trouble != "none":
        keys[table[-1], -1] = values[table[-1], -1] = torch.nan
    metadata = step([(3002, 3003), (2999, 3000), (17, 18), (0, 700), (900, 2500), (2990, 3003)], table)
    ours = attention_for(shape).plan(metadata)(q[: metadata.tokens], keys, values, *sinks)
    monkeypatch.setattr(hopper, "is_hopper", lambda device: False)
    assert ours.equal(attention_for(shape).plan(metadata)(q[: metadata.tokens], keys, values, *sinks))
