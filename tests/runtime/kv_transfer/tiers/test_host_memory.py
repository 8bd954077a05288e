"""The host cache's memory: copies of every kind of pool, and how much of a container it takes."""

import pytest
import torch

from baton_runtime.kernels.reference import Kernels
from baton_runtime.kv_transfer.tiers import host_memory
from baton_runtime.kv_transfer.tiers.budget import GIB, HostBudget
from baton_runtime.kv_transfer.tiers.rank_tiers import plan_host_cache
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.options import ConfigurationError, EngineOptions
from tests.support.kv.host_copies import REGIONS, assert_round_trip

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", REGIONS)
@pytest.mark.parametrize("buffer_bytes", [50_000, 1 << 20], ids=["less than a state", "many pages"])
def test_pages_and_states_come_back_bit_for_bit(kind, buffer_bytes, monkeypatch):
    monkeypatch.setattr(host_memory, "MAX_WRITE_BYTES", 20_000)
    monkeypatch.setattr(host_memory, "INDEXED_BYTES", 600_000)
    assert_round_trip(REGIONS[kind], CPU, buffer_bytes)


def machine(root, available=900, files=None):
    """One of 1,000 GiB. `files` are under /sys/fs/cgroup."""
    meminfo = f"MemTotal: {1000 << 20} kB\nMemFree: 1 kB\nMemAvailable: {available << 20} kB\n"
    texts = {"proc/meminfo": meminfo, "proc/self/cgroup": "4:memory:/\n0::/jobs/baton\n"}
    for name, text in (
        texts | {f"sys/fs/cgroup/{name}": text for name, text in (files or {}).items()}
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


def container(root, used, folder=".", cached=0):
    """With a limit of 100 GiB."""
    stat = f"anon 1\ninactive_file {cached * GIB}\n"
    files = {"memory.max": 100 * GIB, "memory.current": used * GIB, "memory.stat": stat}
    return machine(root, files={f"{folder}/{name}": text for name, text in files.items()})


@pytest.mark.parametrize("folder", [".", "jobs", "jobs/baton"])
def test_all_ranks_of_all_workers_plan_half_of_a_limit_together(tmp_path, folder):
    assert HostBudget(None, 4, 0.5, container(tmp_path, 10, folder)).size() == 50 * GIB // 8


def test_a_limit_of_cgroup_v1_counts_too(tmp_path):
    files = {"memory/memory.limit_in_bytes": 10 * GIB, "memory/memory.usage_in_bytes": 9 * GIB}
    budget = HostBudget(None, root=machine(tmp_path, files=files))
    assert (budget.size(), budget.can_spare(1)) == (5 * GIB, False)


def test_without_a_limit_a_rank_takes_little_of_a_large_machine(tmp_path):
    assert HostBudget(None, root=machine(tmp_path, files={"memory.max": "max"})).size() == 16 * GIB


@pytest.mark.parametrize(
    ("given", "used", "cached", "grows", "excess"),
    [(None, 78, 0, True, 0), (None, 80, 0, False, 0), (None, 99, 50, True, 0), (None, 94, 0, False, 4),
     (90 * GIB, 94, 0, True, 0), (900 * GIB, 96, 0, False, 0), (900 * GIB, 99, 0, False, 1)],
)  # fmt: skip
def test_it_stops_short_of_the_limit_and_gives_way_to_others(tmp_path, given, used, cached, grows, excess):
    budget = HostBudget(given, root=container(tmp_path, used, cached=cached))
    assert (budget.can_spare(GIB), budget.excess()) == (grows, excess * GIB)


def test_a_full_machine_stops_it_even_below_its_limit(tmp_path):
    assert not HostBudget(None, root=machine(container(tmp_path, 1), available=150)).can_spare(1)


def test_a_given_size_covers_pages_and_states_of_all_ranks_and_one_without_a_unit_is_explained():
    pool = KVPool(REGIONS["hybrid"], 4, 16, CPU, Kernels(), 4)
    plan = plan_host_cache(
        pool, HostBudget(EngineOptions(host_cache_size="1.5Gi").host_cache_bytes, 3), 0, list
    )
    assert 0.97 < sum(each.slots * each.slot_bytes for each in plan[:2]) / (GIB / 2) <= 1
    with pytest.raises(ConfigurationError, match=r"is 45 bytes.*with a unit"):
        plan_host_cache(pool, HostBudget(45), 0, list)
