"""The scales that a checkpoint was calibrated with for an FP8 KV cache."""

import math
from collections.abc import Callable, Collection

from torch import Tensor

from baton_runtime.kernels.quantized.matrix import KVScales
from baton_runtime.options import ConfigurationError

# Under an attention module, as compressed-tensors, ModelOpt and AutoFP8 name them. {} is k or v.
NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")


def read_kv_scales(names: Collection[str], tensor: Callable[[str], Tensor], attention: str) -> KVScales:
    """Without any, they are 1. Of a scale for each head the largest is taken, with which none overflows."""

    def read(letter: str) -> float | None:
        for name in (f"{attention}.{name.format(letter)}" for name in NAMES):
            if name in names:
                scales = tensor(name).float()
                if not 0 < (scale := float(scales.max()) if scales.numel() else math.nan) < math.inf:
                    raise ConfigurationError(f"tensor {name} is {scale}, which cannot scale a KV cache")
                return scale
        return None

    keys, values = read("k"), read("v")
    return KVScales(keys or values or 1.0, values or keys or 1.0)
