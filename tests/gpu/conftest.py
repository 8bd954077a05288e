"""Several processes may run these tests on one GPU, so each gives back the memory that a test took."""

import gc

import pytest


@pytest.fixture(autouse=True)
def free_memory():
    yield
    import torch

    gc.collect()  # runners are in reference cycles
    torch.cuda.empty_cache()
