import numpy as np
import torch


def sampling_rows(rows):
    """The kernels' form of (temperature, top_k, top_p, seed) tuples."""
    metadata = np.dtype([("temperature", "<f4"), ("top_p", "<f4"), ("top_k", "<i4"), ("seed", "<i8")])
    records = np.array([(t, p, k, seed) for t, k, p, seed in rows], metadata)
    return torch.from_numpy(records.view("<i4").reshape(len(rows), -1))
