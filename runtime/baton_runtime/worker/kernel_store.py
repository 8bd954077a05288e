"""Compiled kernels that pods share through a volume, while each compiles in folders of its own.

Compilers replace files that other hosts have open, which NFS punishes. So the volume holds only archives,
one for each finished kernel. Each appears whole, and one that cannot be read only costs a compilation.
"""

import hashlib
import importlib.util
import logging
import os
import tempfile
import threading
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from baton_runtime.options import KERNEL_STORE_ENV, KERNELS_ENV

log = logging.getLogger(__name__)

SAVE_SECONDS = 15  # some kernels are compiled only when a request needs them
QUIET_SECONDS = 5  # ninja writes its records after the library
READERS = 8
# A kernel's folder, by a file that only a finished one has.
_FINISHED = ("triton/*/__grp__*", "triton/*/*.so", "flashinfer/.cache/flashinfer/*/*/cached_ops/*/*.so")


def share_kernels() -> None:
    """If the pod has a store, fetch its kernels now and add new ones for as long as the process lives."""
    if (local := os.environ.get(KERNELS_ENV)) and (shared := os.environ.get(KERNEL_STORE_ENV)):
        store = KernelStore(Path(local), Path(shared))
        store.restore()
        threading.Thread(target=store.keep_saving, name="kernel store", daemon=True).start()


class KernelStore:
    def __init__(self, local: Path, shared: Path) -> None:
        self._local, self._shared = local, shared / _toolchain(local)
        self._seen: set[Path] = set()

    def restore(self) -> None:
        present = {self._archive_of(folder) for folder in self._finished()}  # after a container's restart
        try:
            self._local.mkdir(parents=True, exist_ok=True)
            archives = set(self._shared.glob("*.zip")) - present
        except OSError as error:
            log.warning("compiled kernels cannot be fetched from %s: %s", self._shared, error)
            return
        with ThreadPoolExecutor(READERS) as readers:
            if count := sum(readers.map(self._unpack, archives)):
                log.info("fetched %d compiled kernels from %s", count, self._shared)

    def keep_saving(self) -> None:
        while True:
            time.sleep(SAVE_SECONDS)
            self.save()

    def save(self) -> None:
        failure = None
        for folder in self._finished() - self._seen:
            try:
                files = list(_files_of(folder))
                if all(time.time() - file.stat().st_mtime > QUIET_SECONDS for file in files):
                    self._seen.add(folder)
                    self._pack(files, self._archive_of(folder))
            except OSError as error:
                failure = error
        if failure:
            log.warning("compiled kernels cannot be kept in %s: %s", self._shared, failure)

    def _finished(self) -> set[Path]:
        return {file.parent for pattern in _FINISHED for file in self._local.glob(pattern)}

    def _archive_of(self, folder: Path) -> Path:
        return self._shared / f"{_digest(str(folder))}.zip"

    def _pack(self, files: list[Path], archive: Path) -> None:
        if archive.exists():
            return
        self._shared.mkdir(parents=True, exist_ok=True)
        temporary = archive.with_suffix(f".{uuid.uuid4().hex}")
        try:
            with zipfile.ZipFile(temporary, "w") as packed:
                for file in files:
                    member = zipfile.ZipInfo(str(file.relative_to(self._local)))
                    # Rounded down: ninja compiles again if an object is newer than its record of it.
                    member.comment = b"%d" % file.stat().st_mtime
                    packed.writestr(member, file.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
            if not archive.exists():
                temporary.rename(archive)
        finally:
            temporary.unlink(missing_ok=True)

    def _unpack(self, archive: Path) -> bool:
        try:
            with (
                tempfile.TemporaryDirectory(dir=self._local) as temporary,
                zipfile.ZipFile(archive) as packed,
            ):
                files = {
                    Path(packed.extract(member, temporary)): int(member.comment)
                    for member in packed.infolist()
                }
                for file, modified in files.items():
                    target = self._local / file.relative_to(temporary)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.utime(file, (modified, modified))
                    file.replace(target)
        except (OSError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
            log.warning("%s cannot be read, so its kernel is compiled again: %s", archive, error)
            if not isinstance(error, OSError):
                with suppress(OSError):
                    archive.unlink()  # to make way for a sound one
            return False
        return True


def _files_of(folder: Path) -> Iterator[Path]:
    """With FlashInfer's generated sources, which must be older than what was built from them."""
    sources = folder.parent.with_name("generated") / folder.name
    for part in (sources, folder) if folder.parent.name == "cached_ops" else (folder,):
        yield from (file for file in part.rglob("*") if file.is_file())


def _toolchain(local: Path) -> str:
    """Kernels hold absolute paths, and ninja finds them stale once their libraries are installed anew."""
    specs = filter(None, map(importlib.util.find_spec, ("torch", "triton", "flashinfer")))
    installed = [(spec.origin, int(os.stat(spec.origin).st_mtime)) for spec in specs if spec.origin]
    return _digest(repr((str(local), installed)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
