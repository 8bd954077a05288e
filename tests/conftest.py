"""Options, markers and fixtures for all tests."""

import ctypes
import gc
import importlib
import os
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# xdist hands out whole files in order. A long one at the end would leave the other processes idle.
LONGEST_FIRST = (
    *("e2e", "test_scheduler.py", "test_handoff.py", "spec_decode", "kernels", "models", "model_runner"),
    *("loader", "parallel", "packaging", "operator", "clients", "router"),
)


@cache
def has_gpu():
    """Without a driver it imports no torch, for which xdist's processes would wait before they even start."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def pytest_xdist_auto_num_workers():
    """Two by default, since a few tests take half of a small machine's memory. A GPU takes one."""
    if has_gpu():
        return 0
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads spin, and would starve the other process
    return int(os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", 2))


def pytest_configure(config):
    if not has_gpu():
        os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel's module is imported


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that never die. Walking them would stall a test for half a second."""
    gc.disable()
    try:
        result = yield
        if "tests.support.models.checkpoints" in sys.modules:  # transformers would wait for the first model
            importlib.import_module("transformers.modeling_utils")
        return result
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    def position(item):
        folders = item.nodeid.partition("::")[0].split("/")
        return next((n for n, name in enumerate(LONGEST_FIRST) if name in folders), len(LONGEST_FIRST))

    items.sort(key=position)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")
    if marker := item.get_closest_marker("gpus"):
        import torch

        if torch.cuda.device_count() < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} CUDA GPUs")
    if item.get_closest_marker("rdma") and not any(Path("/dev/infiniband").glob("uverbs*")):
        pytest.skip("needs an RDMA device")


def forbid_skip(report):
    """With BATON_FORBID_SKIPS=1, a missing dependency cannot make a run look green."""
    if report.skipped and os.environ.get("BATON_FORBID_SKIPS") == "1":
        report.outcome, report.longrepr = (
            "failed",
            f"only GPU and RDMA tests may be skipped: {report.longrepr}",
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not any(map(item.get_closest_marker, ("gpu", "rdma"))):
        forbid_skip(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    forbid_skip(report)
    return report


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small seeded Qwen3."""
    from tests.support.models.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The folder of a vision family's small seeded checkpoint."""
    from tests.support.models.vision import write_vision

    return cache(lambda family: write_vision(tmp_path_factory.mktemp(family), family))
