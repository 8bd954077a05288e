"""What a container may use of its host."""

import os

import pytest

from baton_runtime.model_runner.devices import choose_device, cpu_limit, memory_limit
from baton_runtime.options import ConfigurationError

QUOTA, PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cgroup(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 16),
        ({QUOTA: -1, PERIOD: 100000}, 16),
        ({QUOTA: 200000, PERIOD: 50000}, 4),
    ],
)
def test_the_cpu_quota_of_either_cgroup_version_caps_the_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    assert cpu_limit(cgroup(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, PHYSICAL),
        ({"memory.max": "max"}, PHYSICAL),
        ({"memory.max": 1 << 28}, 1 << 28),
        ({"memory/memory.limit_in_bytes": 2**63 - 4096}, PHYSICAL),
        ({"memory/memory.limit_in_bytes": 1 << 29}, 1 << 29),
    ],
)
def test_the_memory_limit_of_either_cgroup_version_caps_the_hosts(files, limit, tmp_path):
    assert memory_limit(cgroup(tmp_path, files)) == limit


@pytest.mark.parametrize("name", ["tpu", "cuda:99"])
def test_a_device_that_is_not_there_is_refused_by_name(name, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # leaves this process's threads alone
    with pytest.raises(ConfigurationError, match=name):
        choose_device(name)
