"""A kernel that differs from torch is replaced or refused by name."""

from functools import cache, partial
from unittest import mock

import pytest
import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.kernels.fused import FusedKernels
from baton_runtime.kernels.moe.fused import FusedExpertKernels
from baton_runtime.layers.attention.interface import SplitAttention
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend
from baton_runtime.lora.store import AdapterStore
from baton_runtime.model_runner import backends, build
from baton_runtime.model_runner.kernel_checks import attention, layers
from baton_runtime.model_runner.kernel_checks.comparison import KernelComparison
from baton_runtime.model_runner.kernel_checks.elementwise import check_elementwise
from baton_runtime.models.registry import read_config
from baton_runtime.options import FaultyKernel
from benchmarks.adapters import write_random_adapter
from tests.support.kernels.compare import DEVICE, DTYPE, ON_GPU, add_like_tensor_cores
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.families import FAMILIES, write_family
from tests.support.models.hybrid import FULL, LINEAR, write_hybrid
from tests.support.models.moe import MOE_FAMILIES, write_moe
from tests.support.runners.in_process import load_runner

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SMALL_HYBRIDS = {
    "qwen3-next": {"layer_types": [LINEAR, FULL], "linear_value_head_dim": 8, "moe_intermediate_size": 8,
                   "shared_expert_intermediate_size": 8},
    "nemotron-latent": {"hybrid_override_pattern": "M*E", "mamba_head_dim": 8, "moe_intermediate_size": 8,
                        "moe_latent_size": 8, "moe_shared_expert_intermediate_size": 8},
}  # fmt: skip


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """The interpreter takes a second for what a GPU does in microseconds."""
    monkeypatch.setattr(layers, "TOKENS", (1, 4))
    monkeypatch.setattr(layers, "ROUTED_TOKENS", 8)
    monkeypatch.setattr(attention, "STEPS", {"decoding": [(1, 70), (1, 3)], "prompts": [(9, 70), (7, 7)]})


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    @cache
    def load(family):
        write = (
            write_moe if family in MOE_FAMILIES else write_family if family in FAMILIES else write_checkpoint
        )
        if family in SMALL_HYBRIDS:
            write = partial(write_hybrid, **SMALL_HYBRIDS[family])
        model = write(tmp_path_factory.mktemp(family), family, **SMALL)
        config = read_config(Checkpoint(model, None).config, None)
        ctx = backends.fused_context(config, DEVICE, DTYPE, "none")
        with mock.patch.object(build, "build_context", lambda *given: ctx):
            return load_runner(model, DEVICE, max_running_requests=2, max_total_tokens=64), config, ctx

    return load


def check_kernels(runner, config, ctx):
    check_elementwise(KernelComparison(ctx), config)
    matmuls = layers.find_matmuls(runner.model, runner.warm_up_one_token)
    layers.check_layers(KernelComparison(ctx), runner.model, matmuls, runner.limits.chunk_tokens)


def checked(name, runner, config, ctx):
    given = config, runner.limits, ctx
    return backends.checked_attention(backends.build_attention(name, *given), name, *given)


@pytest.mark.parametrize(
    "family",
    [
        "Qwen3",
        "deepseek-v3",
        *SMALL_HYBRIDS,
        pytest.param("gemma2", marks=pytest.mark.slow),
        pytest.param("llama4-scout", marks=pytest.mark.slow),
    ],
)
def test_sound_kernels_pass(loaded, family):
    runner, config, ctx = loaded(family)
    check_kernels(runner, config, ctx)
    assert checked("triton", runner, config, ctx).name == "triton"


@pytest.mark.parametrize(
    ("owner", "method", "spoil", "named"),
    [
        (FusedKernels, "linear", lambda y: y * 1.1, r"the matmul of \d+ x 16 weights for 1 tokens"),
        (FusedKernels, "rotate_and_store", lambda q: q.flip(0), "RoPE"),
        (FusedKernels, "sample", lambda tokens: tokens ^ 1, "sampling"),
        (FusedKernels, "checksum", lambda sums: sums + 1, "the checksum of KV"),
        (FusedExpertKernels, "run", lambda _: lambda add_to: add_to, "the experts for 1 tokens"),
        (
            FusedExpertKernels,
            "route",
            lambda r: r._replace(experts=r.experts.flip(0)),
            "the choice of experts",
        ),
    ],
)
def test_a_wrong_kernel_is_refused_by_name(loaded, monkeypatch, owner, method, spoil, named):
    given, sound = loaded("Qwen3" if owner is FusedKernels else "deepseek-v3"), getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **options: spoil(sound(*args, **options)))
    with pytest.raises(FaultyKernel, match=f"^faulty kernel: {named} differs from torch on "):
        check_kernels(*given)


def test_a_deterministic_worker_refuses_a_matmul_that_depends_on_the_batch(loaded, monkeypatch):
    runner, config, _ = loaded("Qwen3")
    ctx, sound = (
        backends.fused_context(config, DEVICE, DTYPE, "none", deterministic=True),
        FusedKernels.linear,
    )
    add_like_tensor_cores(monkeypatch)
    check_kernels(runner, config, ctx)
    monkeypatch.setattr(
        FusedKernels, "linear", lambda own, x, *a, **k: sound(own, x, *a, **k) * (1 + len(x) / 256)
    )
    with pytest.raises(FaultyKernel, match=r"the matmul of .* depends on the batch on .*--no-deterministic"):
        check_kernels(runner, config, ctx)


def test_a_deterministic_worker_refuses_attention_whose_prompts_and_decodes_differ(loaded, monkeypatch):
    (runner, config, _), dtype = loaded("Qwen3"), torch.bfloat16 if ON_GPU else torch.float16
    ctx, sound = backends.fused_context(config, DEVICE, dtype, "none", deterministic=True), TritonDecode.plan
    add_like_tensor_cores(monkeypatch)
    checked("triton", runner, config, ctx)
    monkeypatch.setattr(TritonDecode, "plan", lambda *given: lambda each: sound(*given)(each).mul_(1 + 2**-7))
    with pytest.raises(FaultyKernel, match="triton attention for prompts depends on the batch"):
        checked("triton", runner, config, ctx)


def test_wrong_lora_kernels_fail_every_adapter_and_not_the_worker(loaded, monkeypatch, tmp_path):
    (runner, config, ctx), sound = loaded("Qwen3"), FusedKernels.add_low_rank
    matmuls = layers.find_matmuls(runner.model, runner.warm_up_one_token)
    given = KernelComparison(ctx), {kind: linear for kind, linear in matmuls.items() if kind.gated}, 1
    assert build._adapter_fault(*given) is None
    monkeypatch.setattr(FusedKernels, "add_low_rank", lambda *args: sound(*args) * 1.1)
    store = AdapterStore(runner.adapter_store.layout, 1 << 30, build._adapter_fault(*given))
    with pytest.raises(FaultyKernel, match=r"^adapter 'sql': faulty kernel: the adapters' update .* differs"):
        store.add("sql", write_random_adapter(tmp_path / "sql", config, 2))


class Silent(TritonExtend):
    name = "flashinfer"

    def plan(self, layout):
        return lambda operands: operands.out.zero_()


class Unfit(TritonExtend):
    name = "flashinfer"

    def plan(self, layout):
        raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(("kernel", "fault"), [(Silent, "differs from torch"), (Unfit, "does not run")])
def test_faulty_flashinfer_gives_way_to_triton_unless_it_was_asked_for(loaded, monkeypatch, kernel, fault):
    (runner, config, ctx), per_head = loaded("Qwen3"), backends._per_head

    def with_fault(name, shape, ctx):
        if name in ("triton", "torch"):
            return per_head(name, shape, ctx)
        return SplitAttention(
            kernel(shape, ctx.dtype, ctx.device), TritonDecode(shape, ctx.dtype, ctx.device)
        )

    monkeypatch.setattr(backends, "_per_head", with_fault)
    assert checked("auto", runner, config, ctx).name == "triton"
    with pytest.raises(FaultyKernel, match=f"flashinfer.triton attention for prompts {fault}"):
        checked("flashinfer", runner, config, ctx)
