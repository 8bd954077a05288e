"""Operations on long lists of token ids, several times faster than Python's own loops over them."""

from array import array
from collections.abc import Collection
from typing import Any, TypeGuard

import numpy as np

_SHORT = 256  # below this, `max` is faster than a call of numpy


def packed(keys: list[int]) -> bytes:
    """As 32-bit integers. An image's keys are negative."""
    unsigned = array("I")  # which CPython fills five times as fast as a signed one
    try:
        unsigned.fromlist(keys)
    except OverflowError:
        return array("i", keys).tobytes()
    return unsigned.tobytes()


def first_unknown(ids: Collection[int], vocab_size: int) -> int | None:
    """The first that is outside the vocabulary, if any is."""
    if isinstance(ids, list) and len(ids) > _SHORT:
        unsigned = array("I")
        try:
            unsigned.fromlist(ids)
            if np.frombuffer(unsigned, np.uint32).max() < vocab_size:
                return None
        except OverflowError:
            pass
    elif not ids or (min(ids) >= 0 and max(ids) < vocab_size):
        return None
    return next(token for token in ids if not 0 <= token < vocab_size)


def are_ids(items: list[Any]) -> TypeGuard[list[int]]:
    """Whether all are integers."""
    try:
        array("I").fromlist(items)
    except TypeError:
        return False
    except OverflowError:
        return all(isinstance(item, int) for item in items)
    return True
