"""Transfer between processes on one host: CUDA IPC for GPU memory, a shared anonymous file for the CPU's."""

import ctypes
import mmap
import os
import secrets
import weakref
from functools import cache

import torch

from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.interface import Reader
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.worker_info import StagingEndpoint

ADVICE = "`local` needs both workers on one host, with the same user and process namespace; use `mooncake`"
CUDA_IPC_LAZY_PEER_ACCESS = 1


class LocalTransport:
    name = "local"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.protocols: set[str] = set()

    def expose(self, size: int) -> tuple[torch.Tensor, StagingEndpoint]:
        if self._device.type == "cuda":
            memory, handle, base = self.allocate(size), _IpcHandle(), ctypes.c_uint64()
            pointer = ctypes.c_uint64(memory.data_ptr())
            try:
                _cuda("cuMemGetAddressRange_v2", ctypes.byref(base), None, pointer)
                _cuda("cuIpcGetMemHandle", ctypes.byref(handle), base)
            except TransferError:
                raise ConfigurationError(
                    "CUDA cannot share this worker's memory for the `local` transport. Take "
                    "expandable_segments out of PYTORCH_CUDA_ALLOC_CONF, or use --transfer-backend mooncake"
                ) from None
            return memory, StagingEndpoint(
                self.name, f"cuda {bytes(handle).hex()}", pointer.value - base.value, size
            )
        # Unlike a file in /dev/shm, this cannot outlive a process that is killed.
        name = f"baton-{secrets.token_hex(8)}"
        descriptor = os.memfd_create(name)
        os.ftruncate(descriptor, size)
        mapping = mmap.mmap(descriptor, size)
        weakref.finalize(mapping, os.close, descriptor)
        memory = torch.frombuffer(mapping, dtype=torch.uint8)
        return memory, StagingEndpoint(self.name, f"file {os.getpid()} {descriptor} {name}", 0, size)

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def open(self, endpoint: StagingEndpoint) -> Reader:
        match endpoint.address.split():
            case ["file", pid, descriptor, name]:
                return _open_file(f"/proc/{int(pid)}/fd/{int(descriptor)}", name, endpoint.size)
            case ["cuda", handle] if self._device.type == "cuda":
                return _CudaReader(self._device, bytes.fromhex(handle), endpoint.base)
        raise TransferError("a CPU worker cannot read a GPU worker's memory over `local`; use `mooncake`")


def _open_file(path: str, name: str, size: int) -> Reader:
    try:
        if name not in os.readlink(path):
            raise TransferError(f"its memory is not on this host: {ADVICE}")
        with open(path, "r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    except OSError as error:
        raise TransferError(f"its memory cannot be opened ({error.strerror}): {ADVICE}") from None

    def read(offset: int, into: torch.Tensor) -> None:
        into.copy_(memory[offset : offset + len(into)])

    return read


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _CudaReader:
    def __init__(self, device: torch.device, handle: bytes, base: int) -> None:
        torch.cuda.set_device(device)
        mapped = ctypes.c_uint64()
        ipc = _IpcHandle.from_buffer_copy(handle)
        _cuda("cuIpcOpenMemHandle_v2", ctypes.byref(mapped), ipc, CUDA_IPC_LAZY_PEER_ACCESS)
        self._base = mapped.value + base
        weakref.finalize(self, _unmap, device, mapped)

    def __call__(self, offset: int, into: torch.Tensor) -> None:
        stream = torch.cuda.current_stream()
        target, source = ctypes.c_uint64(into.data_ptr()), ctypes.c_uint64(self._base + offset)
        size = ctypes.c_size_t(len(into))
        _cuda("cuMemcpyDtoDAsync_v2", target, source, size, ctypes.c_void_p(stream.cuda_stream))
        stream.synchronize()


def _unmap(device: torch.device, mapped: ctypes.c_uint64) -> None:
    torch.cuda.set_device(device)
    _cuda("cuIpcCloseMemHandle", mapped)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _cuda(function: str, *arguments: object) -> None:
    """Call the driver itself: torch's own IPC pickles its handles and leaves files behind when killed."""
    torch.cuda.current_stream().query()  # makes the device's context current on this thread
    if status := getattr(_driver(), function)(*arguments):
        raise TransferError(f"{function} failed with CUDA error {status}: {ADVICE}")
