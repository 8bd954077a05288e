"""Pods that share compiled kernels. Each has the same folder, so a new pod here is an emptied one."""

import shutil
from pathlib import Path

import pytest
from triton.runtime.cache import FileCacheManager

from baton_runtime.options import KERNEL_STORE_ENV, KERNELS_ENV
from baton_runtime.worker import kernel_store
from baton_runtime.worker.kernel_store import KernelStore, share_kernels


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "pod/triton"))
    monkeypatch.setattr(kernel_store, "QUIET_SECONDS", -1)
    return tmp_path / "pod"


@pytest.fixture
def claim(tmp_path):
    return tmp_path / "claim"


def compile_kernel(key, code=b"code", finish=True):
    cache = FileCacheManager(key)
    files = {"add.cubin": cache.put(code, "add.cubin")}
    if finish:
        cache.put_group("add.json", files)


def code_of(key):
    group = FileCacheManager(key).get_group("add.json")
    return group and Path(group["add.cubin"]).read_bytes()


def new_pod(local, claim):
    shutil.rmtree(local)
    (store := KernelStore(local, claim)).restore()
    return store


def test_a_new_pod_has_the_kernels_that_another_had_finished(local, claim, monkeypatch):
    compile_kernel("done")
    compile_kernel("begun", finish=False)
    KernelStore(local, claim).save()
    shutil.rmtree(local)
    monkeypatch.setenv(KERNELS_ENV, str(local))
    monkeypatch.setenv(KERNEL_STORE_ENV, str(claim))
    monkeypatch.setattr(KernelStore, "keep_saving", lambda store: None)
    share_kernels()
    assert [folder.name for folder in local.glob("*/*")] == ["done"]
    assert code_of("done") == b"code"


def test_what_is_on_the_claim_is_never_replaced(local, claim):
    compile_kernel("key", b"first")
    KernelStore(local, claim).save()
    compile_kernel("key", b"second")
    KernelStore(local, claim).save()
    new_pod(local, claim)
    assert code_of("key") == b"first"


def test_a_build_comes_with_its_sources_and_its_times_once_it_is_quiet(local, claim, monkeypatch):
    workspace = local / "flashinfer/.cache/flashinfer/0.6.11/90a"
    names = ["generated/decode/kernel.cu", "cached_ops/decode/.ninja_log", "cached_ops/decode/decode.so"]
    for name in names:
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(name)
    times = [int((workspace / name).stat().st_mtime) for name in names]
    store = KernelStore(local, claim)
    with monkeypatch.context() as patch:
        patch.setattr(kernel_store, "QUIET_SECONDS", 60)
        store.save()
    assert not claim.exists()
    store.save()
    new_pod(local, claim)
    assert [(workspace / name).stat().st_mtime for name in names] == times


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:70] + bytes(20) + data[90:]])
def test_a_damaged_archive_gives_nothing_and_is_made_again(local, claim, damage):
    compile_kernel("key", bytes(range(256)))
    KernelStore(local, claim).save()
    (archive,) = claim.glob("*/*")
    archive.write_bytes(damage(archive.read_bytes()))
    store = new_pod(local, claim)
    assert list(local.iterdir()) == []
    compile_kernel("key")
    store.save()
    new_pod(local, claim)
    assert code_of("key") == b"code"


def test_a_claim_that_cannot_be_written_costs_one_warning(local, claim, caplog):
    claim.touch()
    compile_kernel("key")
    (store := KernelStore(local, claim)).restore()
    store.save()
    store.save()
    assert caplog.text.count("cannot be kept") == 1
