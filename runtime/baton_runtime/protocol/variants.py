"""What decides a request's KV besides its tokens, as one small number. 0 is the plain model.

The low bits are its adapter, counted from 1 in the order of `WorkerInfo.adapters`.
"""

from typing import Annotated

from msgspec import Meta

LONG = 128  # it is past LongRoPE's switch, so all of its positions turn by the long factors
ADAPTER = LONG - 1
TOKEN_BITS = 23

Variant = Annotated[int, Meta(ge=0, lt=2 * LONG)]


def marked(keys: list[int], variant: int) -> list[int]:
    """Every prefix has the first token, so with the variant above its bits, no two variants share one."""
    return [keys[0] ^ variant << TOKEN_BITS, *keys[1:]] if variant else keys


def variant_of(adapter: int, tokens: int, rope_switch: int) -> int:
    return adapter | LONG if 0 < rope_switch < tokens else adapter
