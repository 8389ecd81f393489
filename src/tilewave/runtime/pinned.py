"""Host memory that a GPU can address, and words in it by which a GPU's stream and the host take turns."""

import ctypes
import mmap
import time
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewave.errors import OutOfMemoryError
from tilewave.runtime import memory, virtual_memory

_PORTABLE_AND_MAPPED = 3
_WAIT_UNTIL_EQUAL = 1


class Pinned(NamedTuple):
    """Two views of the same bytes. They last while `on_host`, or any view of either, does."""

    on_host: Tensor
    on_device: Tensor


def pinned(size: int, device: torch.device) -> Pinned:
    """Zeros. PyTorch's own pinned memory would round the size up to a power of two."""
    mapped = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE"):  # which pins twice as fast, and reads faster
        mapped.madvise(mmap.MADV_HUGEPAGE)
    owner = np.frombuffer(mapped, np.uint8)
    on_host = torch.from_numpy(owner)
    if device.type != "cuda":
        return Pinned(on_host, on_host)
    address, device_address = c_void_p(on_host.data_ptr()), c_void_p()
    with torch.cuda.device(device):
        if status := _runtime("HostRegister")(address, c_size_t(size), _PORTABLE_AND_MAPPED):
            _runtime("GetLastError")()
            raise OutOfMemoryError(
                f"out of memory on the host: {memory.in_words(size)} cannot be pinned (error {status})"
            )
        weakref.finalize(owner, _unpin, address, device, mapped).atexit = False
        _runtime("HostGetDevicePointer")(byref(device_address), address, 0)
    interface = {"shape": (size,), "typestr": "|u1", "data": (device_address.value, False), "version": 2}
    return Pinned(
        on_host, torch.as_tensor(SimpleNamespace(owner=owner, __cuda_array_interface__=interface), device=device)
    )


class Word:
    """An int32 that a stream writes and waits for, in a CUDA graph too. On a CPU the caller does both at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._memory = device, pinned(mmap.PAGESIZE, device)
        self._on_host = self._memory.on_host.numpy().view(np.int32)
        self.address = self._memory.on_host.data_ptr()

    @staticmethod
    def is_supported(device: torch.device) -> bool:
        return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)

    def write(self, value: int) -> None:
        if self._device.type == "cuda":
            self._in_stream("cuStreamWriteValue32_v2", value, 0)
        else:
            self._on_host[0] = value

    def wait_for(self, value: int) -> None:
        if self._device.type == "cuda":
            self._in_stream("cuStreamWaitValue32_v2", value, _WAIT_UNTIL_EQUAL)
            return
        while self._on_host[0] != value:
            time.sleep(0)

    def _in_stream(self, name: str, value: int, flags: int) -> None:
        stream = c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        with torch.cuda.device(self._device):
            virtual_memory.call(name, stream, c_uint64(self._memory.on_device.data_ptr()), value, flags)


def _unpin(address: c_void_p, device: torch.device, mapped: mmap.mmap) -> None:
    torch.cuda.default_stream(device).synchronize()  # where steps run
    _runtime("HostUnregister")(address)


@cache
def _runtime(name: str) -> Any:
    """A function of the CUDA or HIP runtime that PyTorch has loaded."""
    return getattr(ctypes.CDLL(torch._C.__file__), ("hip" if torch.version.hip else "cuda") + name)
