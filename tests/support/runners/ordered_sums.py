"""What ranks run to show the order of their sums."""

import torch

from baton_runtime.parallel.dp_gather import DPGather

WIDTH = 257


def rows_of(rank, count, dtype=torch.bfloat16):
    """Each row is the same, so each must get the same sum."""
    return torch.randn(WIDTH, generator=torch.Generator().manual_seed(rank)).to(dtype).repeat(count, 1)


def distinct_sums(groups, counts, dtype):
    """The different rows that all-reduces and reduce-scatters of these sizes give."""
    tp = groups.in_fixed_order().tp
    sums = [tp.all_reduce(rows_of(tp.rank, count, dtype)) for count in counts]
    sums += [tp.reduce_scatter(rows_of(tp.rank, count * tp.size, dtype)) for count in counts]
    return torch.cat(sums).float().unique(dim=0).tolist()


def distinct_dp_sums(groups, steps):
    """Likewise for a layer that DP ranks share. Each step has the number of rows of each."""
    sums = []
    for rows in steps:
        gather = DPGather(groups.in_fixed_order(), rows)
        gathered = gather.gather(rows_of(0, rows[groups.dp.rank]))
        sums.append(gather.reduce(rows_of(groups.tp.rank, len(gathered))))
    return torch.cat(sums).float().unique(dim=0).tolist()
