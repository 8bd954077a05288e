"""A request's variant: its LoRA adapter and its LongRoPE mode in one small number. 0 is the base model.

In a step, the low bits are the adapter's slot in the pool. In cache keys and handoffs they are 0, since the
adapter's id stands for it there. Only workers without `loads_adapters` count it in `WorkerInfo.adapters`.
"""

from typing import Annotated

from msgspec import Meta

LONG = 128  # the request is past LongRoPE's switch, so all of its positions use the long factors
ADAPTER = LONG - 1
TOKEN_BITS = 23

Variant = Annotated[int, Meta(ge=0, lt=2 * LONG)]


def with_variant(keys: list[int], variant: int) -> list[int]:
    """The variant goes above the first key's bits. Every prefix has that key, so variants share none."""
    return [keys[0] ^ variant << TOKEN_BITS, *keys[1:]] if variant else keys


def variant_of(adapter: int, tokens: int, rope_switch: int) -> int:
    return adapter | LONG if 0 < rope_switch < tokens else adapter
