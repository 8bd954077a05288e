"""How the ranks of a DP rank may divide a KV cache."""

from itertools import pairwise

from baton_runtime.kv_cache.spec import CacheLayout, CacheSpec, CacheTensor, FullAttention, RecurrentState
from baton_runtime.protocol.worker_info import KVRegion

# A region's name, width and type, and whether it is one latent for all heads.
DENSE = [("k", 8, "bfloat16", False), ("v", 8, "bfloat16", False)]
LATENT = [("latent", 12, "float32", True)]
MIXED = [("k", 4, "uint8", False), ("index", 2, "float32", True), ("scale", 1, "float32", False)]


def _own(heads, rank, tp):
    first = rank * heads // tp
    return first, max(first + 1, (rank + 1) * heads // tp)


def layout_of(formats, cuts, heads, tp):
    """`cuts` are the bounds of the stages."""

    return tuple(
        tuple(
            KVRegion(name, layers, (0, 1) if shared else _own(heads, rank, tp), width, dtype)
            for name, width, dtype, shared in formats
        )
        for layers in pairwise(cuts)
        for rank in range(tp)
    )


def random_layouts(rng, formats=None):
    """Two of one model, with uneven stages, and sizes such as 2 and 3 of which neither divides the other."""
    formats, layers = formats or rng.choice([DENSE, LATENT, MIXED]), rng.randint(1, 5)
    heads = rng.choice([1, 2, 4, 6, 8])
    sizes = [tp for tp in (1, 2, 3, 4, 8) if heads % tp == 0 or tp % heads == 0]

    def one():
        cuts = sorted(rng.sample(range(1, layers), rng.randrange(min(layers, 3))))
        return layout_of(formats, [0, *cuts, layers], heads, rng.choice(sizes))

    return one(), one()


def random_hybrid_layouts(rng):
    """As `random_layouts`. A stage may lack either kind of layer, and a layer's state may exceed 32 KiB."""
    recurrent = [True, False, *rng.choices([True, True, False], k=rng.randrange(9))]
    rng.shuffle(recurrent)
    width = rng.choice([24, 640, 8192])

    def stage(layers, rank, tp):
        few, many = _own(2, rank, tp), _own(4, rank, tp)
        kv = CacheSpec(FullAttention(), tuple(CacheTensor(name, few, 8, "bfloat16") for name in "kv"))
        tensors = CacheTensor("conv", few, 48, "bfloat16"), CacheTensor("recurrent", many, width, "float32")
        specs = [CacheSpec(RecurrentState(), tensors) if each else kv for each in recurrent]
        return CacheLayout.of(specs).regions(range(*layers))

    def one():
        cuts = sorted(rng.sample(range(1, len(recurrent)), rng.randrange(min(len(recurrent), 3))))
        stages, tp = pairwise([0, *cuts, len(recurrent)]), rng.choice([1, 2, 4])
        return tuple(stage(layers, rank, tp) for layers in stages for rank in range(tp))

    return one(), one()
