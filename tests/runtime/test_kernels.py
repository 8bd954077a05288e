"""Each Triton kernel against its torch twin: on the GPU in bfloat16, or in the interpreter in float32."""

import numpy as np
import pytest
import torch

from baton_runtime.kernels.fused import FusedKernels
from baton_runtime.kernels.plain import Kernels, Norm
from baton_runtime.layers.batch import AttentionShape, Sequences
from baton_runtime.layers.torch_attention import TorchAttention
from baton_runtime.layers.triton_attention import TritonAttention
from tests.support.sampling import sampling_rows

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 2e-2 if ON_GPU else 1e-4
plain, fused = Kernels(), FusedKernels(DEVICE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(DTYPE)


def exact(value):
    """The twin runs in float32, so the tolerance is the kernel's own error."""
    if isinstance(value, Norm):
        return Norm(value.weight.float(), value.eps)
    return value.float().clone() if isinstance(value, torch.Tensor) else value


def assert_close(ours, twin):
    torch.testing.assert_close(ours.float(), twin, atol=TOLERANCE, rtol=TOLERANCE)


@pytest.mark.parametrize(("tokens", "width"), [(1, 7), (3, 576), (5, 2049)])
def test_norm_and_gate(tokens, width):
    x, norm = random(tokens, width), Norm(random(width), 1e-2)
    assert_close(fused.rms_norm(x, norm), plain.rms_norm(exact(x), exact(norm)))
    x = random(tokens, 2 * width)
    assert_close(fused.silu_gate(x), plain.silu_gate(exact(x)))


@pytest.mark.parametrize(("height", "inputs"), [(2, 5), (46, 576), (70, 4100)])
@pytest.mark.parametrize("parts", ["", "norm bias", "norm gated", "bias gated", "bias add_to"])
def test_linear_of_one_token(height, inputs, parts):
    x, weight = random(1, inputs), random(height, inputs, scale=inputs**-0.5)
    extras = {
        "norm": Norm(random(inputs), 1e-2),
        "bias": random(height),
        "gated": True,
        "add_to": random(1, height),
    }
    extras = {name: extras[name] for name in parts.split()}
    twin = plain.linear(exact(x), exact(weight), **{name: exact(value) for name, value in extras.items()})
    assert_close(fused.linear(x, weight, **extras), twin)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(9, 3, 64), (4, 4, 24), (16, 1, 128)])
@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_store(heads, kv_heads, width, normed):
    qkv, cache = random(5, (heads + 2 * kv_heads) * width), random(2, 4, 3, kv_heads, width)
    norms = (Norm(random(width), 1e-2), Norm(random(width), 1e-2)) if normed else None
    angles = torch.rand(20, width // 2, device=DEVICE) * 6
    positions, slots = torch.tensor([[0, 19, 4, 4, 7], [11, 0, 3, 5, 4]], dtype=torch.int32, device=DEVICE)
    where, twin_cache = (torch.cat([angles.cos(), angles.sin()], 1), positions, slots), exact(cache)
    twin = plain.rotate_and_store(exact(qkv), norms and tuple(map(exact, norms)), *where, *twin_cache)
    assert_close(fused.rotate_and_store(qkv, norms, *where, *cache), twin)
    assert_close(cache, twin_cache)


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
        fused.sample(logits, params, positions).tolist() == plain.sample(logits, params, positions).tolist()
    )


@pytest.mark.filterwarnings("ignore")
def test_sampling_from_nan_logits_ends_inside_the_vocabulary():
    params = sampling_rows([(0, 0, 1, 0), (1, 5, 0.5, 0), (1, 0, 0.5, 0)]).to(DEVICE)
    logits, positions = random(3, 100) * torch.nan, torch.ones(3, dtype=torch.int32, device=DEVICE)
    for kernels in (fused, plain):
        assert all(0 <= token < 100 for token in kernels.sample(logits, params, positions).tolist())


def paged(counts, lengths, page_size):
    needed = -(-np.array(lengths) // page_size)
    arrays = [
        np.cumsum([0, *counts]),
        np.cumsum([0, *needed]),
        np.array(lengths),
        (np.array(lengths) - 1) % page_size + 1,
        np.random.default_rng(0).permutation(needed.sum()),
    ]
    host = [array.astype(np.int32) for array in arrays]
    return Sequences(*host), Sequences(*(torch.from_numpy(array).to(DEVICE) for array in host))


def assert_attends_like_torch(backend, shape, counts, lengths, **variant):
    host, device = paged(counts, lengths, shape.page_size)
    decodes = counts.count(1)
    q = random(sum(counts), shape.heads + 2, shape.width, scale=2)[:, : shape.heads]
    keys, values = random(2, len(host.pages), shape.page_size, shape.kv_heads, shape.width)
    twin = TorchAttention(shape, **variant).plan(host, device, decodes, False)
    ours = backend.plan(host, device, decodes, False)
    assert_close(ours(q, keys, values), twin(exact(q), exact(keys), exact(values)))


STEPS = {
    "one-long-decode": ([1], [777]),
    "uneven-decodes": ([1] * 10, [1, 2, 15, 16, 17, 64, 65, 600, 3, 129]),
    "mixed-with-prefixes": ([1, 1, 2, 131, 40], [70, 1, 2, 131, 203]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("shape", "variant"),
    [
        (AttentionShape(6, 2, 64, 16, 10), {}),
        (AttentionShape(3, 3, 24, 5, 10), {"window": 50}),
        (AttentionShape(2, 1, 128, 1, 10), {"soft_cap": 3.0}),
    ],
    ids=["plain", "window", "soft-cap"],
)
def test_triton_attention(step, shape, variant):
    assert_attends_like_torch(TritonAttention(shape, DEVICE, **variant), shape, *STEPS[step], **variant)


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("shape", [AttentionShape(14, 2, 128, 16, 10), AttentionShape(3, 3, 128, 5, 10)])
def test_flashinfer_attention(step, shape):
    from baton_runtime.layers.flashinfer_attention import FlashInferAttention

    assert_attends_like_torch(FlashInferAttention(shape, DTYPE, DEVICE), shape, *STEPS[step])
