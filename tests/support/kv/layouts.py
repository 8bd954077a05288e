"""How the ranks of a DP rank may divide a KV cache."""

from itertools import pairwise

from baton_runtime.protocol.messages import KVRegion

# A region's name, width and type, and whether it is one latent for all heads.
DENSE = [("k", 8, "bfloat16", False), ("v", 8, "bfloat16", False)]
LATENT = [("latent", 12, "float32", True)]
MIXED = [("k", 4, "uint8", False), ("index", 2, "float32", True), ("scale", 1, "float32", False)]


def layout_of(formats, cuts, heads, tp):
    """`cuts` are the bounds of the stages."""

    def own(rank):
        first = rank * heads // tp
        return first, max(first + 1, (rank + 1) * heads // tp)

    return tuple(
        tuple(
            KVRegion(name, layers, (0, 1) if shared else own(rank), width, dtype)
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
