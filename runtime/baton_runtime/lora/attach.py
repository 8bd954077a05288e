"""Giving a model's products their part of each adapter."""

from collections.abc import Sequence

from baton_runtime.kernels.reference import LoRAUpdate
from baton_runtime.layers.blocks import Attention, GatedMLP
from baton_runtime.layers.linear import BuildContext, Linear
from baton_runtime.loader.weights import wanted_by_none
from baton_runtime.lora.peft import LoRAAdapter
from baton_runtime.models.decoder import Decoder
from baton_runtime.options import ConfigurationError

RANK_STEP = 16  # the least that a tensor core multiplies


def adapt(model: Decoder, adapters: Sequence[LoRAAdapter], at: BuildContext) -> int:
    """Every rank calls it. Returns the bytes that it took."""
    blocks = [block for block in (*model.attentions, *model.mlps) if isinstance(block, Attention | GatedMLP)]
    products = [child for block in blocks for child in block.children() if isinstance(child, Linear)]
    known = {name for product in products for name, _ in product.rows}
    for adapter in adapters:
        with adapter.blamed():
            if extra := wanted_by_none(sorted(adapter.updates), known, at.groups.replica):
                raise ConfigurationError(
                    f"{extra[0]} is not a matrix of this model that can be adapted: those of dense MLPs, "
                    "and of attention that is not latent"
                )
    for product in products:
        product.update = _gather(product, adapters, at)
    return sum(p.update.down.nbytes + p.update.up.nbytes for p in products if p.update)


def _gather(product: Linear, adapters: Sequence[LoRAAdapter], at: BuildContext) -> LoRAUpdate | None:
    """A rank that has a cut of the inputs gets a partial update, which is summed with the partial product."""
    ranks = [len(a.updates[name].down) for a in adapters for name, _ in product.rows if name in a.updates]
    if not ranks:
        return None
    room, columns, heights = -(-max(ranks) // RANK_STEP) * RANK_STEP, product.columns, product.heights
    downs = at.empty(len(adapters), len(heights), room, columns.size).zero_()
    ups = at.empty(len(adapters), sum(heights), room).zero_()
    for adapter, own_downs, own_ups in zip(adapters, downs, ups, strict=True):
        for (name, rows), down, up in zip(product.rows, own_downs, own_ups.split(heights), strict=True):
            if update := adapter.updates.get(name):
                shape, rank = [len(update.up), update.down.shape[1]], len(update.down)
                if shape != [rows.whole, columns.whole]:
                    raise ConfigurationError(
                        f"adapter {adapter.name!r} is for another model: its {name} has shape {shape}, "
                        f"not {[rows.whole, columns.whole]}"
                    )
                down[:rank] = update.down[:, columns.span]
                up[:, :rank] = update.up[rows.span].float() * update.scale
    return LoRAUpdate(downs, ups, heights)
