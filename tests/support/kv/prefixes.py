"""A look into a DP rank's prefix cache."""

from baton_runtime.kv_cache.prefix_hashes import PrefixHashes


def cached_pages(dp_rank, tokens, group=0):
    """Those that a cache group has of these tokens, from the first on."""
    cache = dp_rank.cache
    length = len(tokens) // cache.page_size
    hashes = PrefixHashes(tokens, (), 0, b"").of_pages(length, cache.page_size)
    return cache.groups[group].cached_run(hashes, 0, length)
