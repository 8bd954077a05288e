"""Each Triton kernel against its torch reference: on a GPU in bfloat16, or interpreted in float32."""

import pytest
import torch

from baton_runtime.kernels.onednn import OneDnnKernels
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.attention.interface import AttentionShape, SplitAttention
from baton_runtime.layers.attention.reference import TorchAttention
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend
from tests.support.kernels.compare import (
    DEVICE,
    DTYPE,
    ON_GPU,
    assert_close,
    exact,
    fused,
    metadata_of,
    random,
    torch_kernels,
)
from tests.support.kernels.sampling import sampling_rows


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("tokens", "width"), [(1, 7), (3, 576), (5, 2049)])
def test_norm_and_gate(tokens, width):
    x, norm = random(tokens, width), NormWeights(random(width), 1e-2)
    assert_close(fused.rms_norm(x, norm), torch_kernels.rms_norm(exact(x), exact(norm)))
    x = random(tokens, 2 * width)
    assert_close(fused.silu_gate(x), torch_kernels.silu_gate(exact(x)))
    assert_close(fused.gelu_gate(x), torch_kernels.gelu_gate(exact(x)))


@pytest.mark.parametrize("width", [7, 1100])
def test_gates_in_place(width):
    x, gate, source, weight = random(3, width), random(3, width + 5)[:, 5:], random(3, 70), random(1, 70) / 8
    for kernel, given in {
        "relu_squared": (),
        "sigmoid_gate": (gate,),
        "token_gate": (source, weight),
    }.items():
        theirs = getattr(torch_kernels, kernel)(exact(x), *map(exact, given))
        assert_close(getattr(fused, kernel)(x.clone(), *given), theirs)


@pytest.mark.parametrize(
    ("gating", "groups", "group", "gains"),
    [("silu", 11, 128, 128), ("sigmoid", 3, 24, 24), ("silu_first", 3, 600, 1800), ("silu_first", 1, 96, 96)],
)
def test_gated_norm(gating, groups, group, gains):
    x, gate = random(2, groups * group), random(2, groups * group + 3)[:, 3:]
    norm = NormWeights(random(gains), 1e-2)
    theirs = torch_kernels.gated_norm(exact(x), exact(gate), exact(norm), group, gating)
    assert_close(fused.gated_norm(x, gate, norm, group, gating), theirs)


@pytest.mark.parametrize(
    ("height", "inputs"),
    [(2, 5), (46, 576), (70, 1100), *[(2050, 1104), (4102, 4104)] * ON_GPU],
)
@pytest.mark.parametrize("parts", ["", "norm bias", "norm gated", "bias gated", "bias add_to"])
@pytest.mark.parametrize("tokens", [1, 19, *[300] * ON_GPU])
def test_linear(tokens, height, inputs, parts):
    x, weight = random(tokens, inputs), random(height, inputs, scale=inputs**-0.5)
    extras = {
        "norm": NormWeights(random(inputs), 1e-2),
        "bias": random(height),
        "gated": True,
        "add_to": random(tokens, height),
    }
    extras = {name: extras[name] for name in parts.split()}
    theirs = torch_kernels.linear(
        exact(x), exact(weight), **{name: exact(value) for name, value in extras.items()}
    )
    assert_close(fused.linear(x, weight, **extras), theirs)


@pytest.mark.parametrize("parts", ["", "norm bias", "norm gated", "bias add_to"])
def test_linear_in_bfloat16_on_a_cpu_that_lacks_it(parts):
    x, weight, kernels = (
        torch.randn(9, 1100).bfloat16(),
        (torch.randn(1000, 1100) / 33).bfloat16(),
        OneDnnKernels(),
    )
    kernels._widens = True
    extras = {
        "norm": NormWeights(x[0], 1e-2),
        "bias": x[1, :1000],
        "gated": True,
        "add_to": x[:, 100:].clone(),
    }
    extras = {name: extras[name] for name in parts.split()}
    theirs = torch_kernels.linear(
        exact(x), exact(weight), **{name: exact(value) for name, value in extras.items()}
    )
    torch.testing.assert_close(kernels.linear(x, weight, **extras), theirs.bfloat16(), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("parts", ["", "norm bias", "norm gated", "bias add_to"])
def test_linear_on_onednn(tokens, parts):
    x, weight = torch.randn(tokens, 301), torch.randn(250, 301) / 17
    extras = {
        "norm": NormWeights(x[0], 1e-2),
        "bias": torch.randn(250),
        "gated": True,
        "add_to": x @ weight.T,
    }
    extras = {name: extras[name] for name in parts.split()}
    theirs = torch_kernels.linear(x, weight, **{name: exact(value) for name, value in extras.items()})
    torch.testing.assert_close(OneDnnKernels().linear(x, weight, **extras), theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rotary"),
    [(9, 3, 64, 64), (4, 4, 24, 24), (16, 1, 128, 128), (9, 3, 128, 64), (2, 1, 24, 6)],
)
@pytest.mark.parametrize(("normed", "interleaved"), [(False, False), (True, False), (True, True)])
def test_rotate_and_store(heads, kv_heads, width, rotary, normed, interleaved):
    gates = heads * width * normed  # rows have gaps where gates lie beside them
    qkv = random(5, gates + (heads + 2 * kv_heads) * width)[:, gates:]
    cache = random(2, 4, 3, kv_heads, width)
    norms = (NormWeights(random(width), 1e-2), NormWeights(random(width), 1e-2)) if normed else None
    angles = torch.rand(20, rotary // 2, device=DEVICE) * 6
    positions, slots = torch.tensor([[0, 19, 4, 4, 7], [11, 0, 3, 5, 4]], dtype=torch.int32, device=DEVICE)
    where, their_cache = (torch.cat([angles.cos(), angles.sin()], 1), positions, slots), exact(cache)
    theirs = torch_kernels.rotate_and_store(
        exact(qkv), norms and tuple(map(exact, norms)), *where, *their_cache, None, interleaved
    )
    assert_close(fused.rotate_and_store(qkv, norms, *where, *cache, None, interleaved), theirs)
    assert_close(cache, their_cache)


@pytest.mark.parametrize("width", [3, 192, 4100])
@pytest.mark.parametrize("into_pool", [False, True])
def test_copy_slots(width, into_pool):
    pool, packed, slots = random(3, 11, width), random(3, 4, width), torch.tensor([10, 0, 4, 5]).to(DEVICE)
    copies = pool.clone(), packed.clone()
    fused.copy_slots(pool, slots, packed, into_pool)
    torch_kernels.copy_slots(copies[0], slots, copies[1], into_pool)
    assert pool.equal(copies[0]) and packed.equal(copies[1]) and packed.equal(pool[:, slots])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow")  # the interpreter's 32-bit hashing wraps, as it should
@pytest.mark.parametrize("vocab", [5, 1000, 151936 if ON_GPU else 9001])
def test_sampling_draws_the_same_tokens(vocab):
    settings = [
        (0, 0, 1),
        (1, 0, 1),
        (0.7, 0, 0.9),
        (1.5, 20, 1),
        (1.2, 3, 0.6),
        (2, 1, 1),
        (1, 0, 0),
        (9, 10**6, 0.1),
    ]
    params = sampling_rows(
        [(*setting, seed) for setting in settings for seed in (0, 12345, 2**63 - 1, 2**31 + 5)]
    ).to(DEVICE)
    logits = random(len(params), vocab, scale=3).bfloat16().to(DTYPE)  # with ties, as a GPU's logits have
    logits[::3, 1] = -torch.inf
    positions = torch.arange(len(params), dtype=torch.int32, device=DEVICE) * 1000
    assert (
        fused.sample(logits, params, positions).tolist()
        == torch_kernels.sample(logits, params, positions).tolist()
    )


@pytest.mark.filterwarnings("ignore")
def assert_attends_like_torch(backend, shape, counts, lengths, padding=0):
    metadata, tokens = metadata_of(counts, lengths, shape.page_size, padding), sum(counts)
    q = random(metadata.tokens, shape.heads + 2, shape.width, scale=2)[:, : shape.heads]
    keys, values = random(2, len(metadata.host.pages), shape.page_size, shape.kv_heads, shape.width)
    sinks = [torch.linspace(-3, 9, shape.heads, device=DEVICE)] * shape.sinks
    theirs = TorchAttention(shape).plan(metadata)(exact(q), exact(keys), exact(values), *sinks)
    assert_close(backend.plan(metadata)(q, keys, values, *sinks)[:tokens], theirs[:tokens])


STEPS = {
    "one-long-decode": ([1], [777]),
    "uneven-decodes": ([1] * 10, [1, 2, 15, 16, 17, 64, 65, 600, 3, 129]),
    "mixed-with-prefixes": ([1, 1, 2, 131, 40], [70, 1, 2, 131, 203]),
    "padded-for-a-graph": ([1, 1, 131, 40], [270, 1, 131, 203], 3),
} | ({"wide": ([1] * 700, [*range(1, 700), 9000])} if ON_GPU else {})


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("heads", "variant"),
    [
        ((6, 2, 64, 16), {}),
        ((3, 3, 24, 5), {"window": 50}),
        ((4, 2, 64, 16), {"sinks": True}),
        ((2, 1, 128, 1), {"cap": 3.0}),
        ((2, 1, 16, 5), {"window": 48, "chunked": True}),
    ],
    ids=["plain", "window", "sinks", "soft-cap", "chunks"],
)
def test_triton_attention(step, heads, variant):
    shape = AttentionShape(*heads, 700, 200, 0.1 if variant else None, **variant)
    halves = (half(shape, DTYPE, DEVICE) for half in (TritonExtend, TritonDecode))
    assert_attends_like_torch(SplitAttention(*halves), shape, *STEPS[step])


@pytest.mark.gpu
@pytest.mark.parametrize("step", [name for name in STEPS if "graph" not in name])
@pytest.mark.parametrize("heads", [(14, 2, 128, 16), (3, 3, 128, 5)])
def test_flashinfer_attention(step, heads):
    from baton_runtime.layers.attention.flashinfer import FlashInferDecode, FlashInferExtend

    shape = AttentionShape(*heads, 700, 200, 0.05 if heads[0] == 3 else None)
    halves = (half(shape, DTYPE, DEVICE) for half in (FlashInferExtend, FlashInferDecode))
    assert_attends_like_torch(SplitAttention(*halves), shape, *STEPS[step])
