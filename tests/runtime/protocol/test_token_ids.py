"""The fast operations on token ids agree with plain ones."""

import random
from array import array
from hashlib import blake2b

import pytest

from baton_runtime.kv_cache.prefix_hashes import PrefixHashes
from baton_runtime.protocol.block_hash import prefix_hashes, with_salt
from baton_runtime.protocol.token_ids import are_ids, first_unknown, packed


@pytest.mark.parametrize("length", [3, 3000])
@pytest.mark.parametrize("unknown", [100, -1, 2**31, 2**32 + 5, -(2**70)])
def test_an_id_outside_the_vocabulary_is_found(length, unknown):
    ids = [99] * length
    assert first_unknown(ids, 100) is None
    assert first_unknown([*ids, unknown, 0], 100) == unknown
    assert are_ids([*ids, unknown])
    assert not are_ids([*ids, unknown, "text"])


def test_negative_keys_are_packed_like_the_others():
    assert packed([1, -2]) == packed([1]) + array("i", [-2]).tobytes()


def test_block_hashes_are_those_that_earlier_releases_report():
    tokens, last, expected = random.Random(0).choices(range(-9, 99_999), k=200), bytes(8), []
    for start in range(0, 192, 64):
        last = blake2b(last + array("i", tokens[start : start + 64]).tobytes(), digest_size=8).digest()
        expected.append(int.from_bytes(last))
    assert prefix_hashes(tokens, 64) == expected
    assert not set(prefix_hashes(with_salt(tokens, b"salt"), 64)) & set(expected)


@pytest.mark.parametrize("page_size", [1, 16, 2048])
def test_page_hashes_do_not_depend_on_how_many_are_asked_for_at_once(page_size):
    tokens, count = random.Random(0).choices(range(99_999), k=4096), 4096 // page_size
    singly = PrefixHashes(tokens, (), 0, b"")
    for pages in range(count):
        singly.of_pages(pages, page_size)
    expected = singly.of_pages(count, page_size)
    for _ in range(2):  # the second finds its runs cached
        assert PrefixHashes(tokens, (), 0, b"").of_pages(count, page_size) == expected
    assert not set(PrefixHashes(tokens, (), 0, b"salt").of_pages(count, page_size)) & set(expected)
