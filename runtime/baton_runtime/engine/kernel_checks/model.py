"""All the checks of a loaded model. Attention is checked earlier, when its backend is chosen."""

import torch

from baton_runtime.engine.backends import attention_shapes
from baton_runtime.engine.engine import Engine
from baton_runtime.engine.kernel_checks.comparison import Comparison
from baton_runtime.engine.kernel_checks.elementwise import check_elementwise
from baton_runtime.engine.kernel_checks.layers import check_head, check_mixture, check_product, find_products
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import Placement
from baton_runtime.layers.mixture import Mixture


@torch.inference_mode()
def check_kernels(engine: Engine, config: ModelConfig, at: Placement) -> None:
    """Every rank calls it. Raises `FaultyKernel`."""
    comparison, model, tokens = Comparison(at), engine.model, engine.limits.chunk_tokens
    for kind, linear in find_products(model, engine.rehearse_one_token).items():
        check_product(comparison, kind, linear, tokens)
    if model.head and model.final:
        check_head(comparison, model.head.weight, model.final.norm)
    if mixture := next((mlp for mlp in model.mlps if isinstance(mlp, Mixture)), None):
        check_mixture(comparison, mixture, tokens)
    check_elementwise(comparison, config, attention_shapes(config, engine.limits, at))
