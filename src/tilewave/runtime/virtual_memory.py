"""Addresses on an NVIDIA GPU that get memory only as it is needed, through the CUDA driver's virtual memory calls."""

import ctypes
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

from tilewave.errors import OutOfMemoryError

_SUPPORTS_VIRTUAL_MEMORY = 102  # a device attribute
_OUT_OF_MEMORY = 2
_PINNED = _ON_DEVICE = 1
_READ_AND_WRITE = 3
_LEAST_EXTENTS = 64  # in a full range. Memory goes back an extent at a time.


class _Properties(ctypes.Structure):
    """CUmemAllocationProp"""

    _fields_ = (
        *(("type", c_int), ("handle_types", c_int), ("location", c_int), ("device", c_int)),
        *(("win32_metadata", c_void_p), ("flags", c_uint64)),
    )


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    """A function of the CUDA driver."""
    status = getattr(_driver(), name)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"out of memory in {name}")
    if status:
        raise RuntimeError(f"{name} failed with the CUDA error {status}")


def _properties(index: int) -> Any:
    return byref(_Properties(type=_PINNED, location=_ON_DEVICE, device=index))


@cache
def granularity(device: torch.device) -> int:
    """The bytes that are mapped at once; 0 where the device has no virtual memory calls. ROCm's are not used."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    supported, size = c_int(), c_size_t()
    try:
        call("cuDeviceGetAttribute", byref(supported), _SUPPORTS_VIRTUAL_MEMORY, device.index)
    except OSError:  # the driver has another name on Windows
        return 0
    if supported.value:
        call("cuMemGetAllocationGranularity", byref(size), _properties(device.index), 0)
    return size.value


class AddressRange:
    """`torch.as_tensor` gives its bytes, and keeps it alive. Its start always has memory, as PyTorch needs."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._granule = granularity(device)
        self._largest_extent = self._whole(size // _LEAST_EXTENTS)
        self._ends = [0]  # of the mapped extents
        address = c_uint64()
        call("cuMemAddressReserve", byref(address), c_size_t(self._whole(size)), c_size_t(0), c_uint64(0), c_uint64(0))
        self._address = address.value
        weakref.finalize(self, _free, device, self._address, self._ends, self._whole(size)).atexit = False
        self.back(1)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address, False),
            "version": 3,
        }

    def back(self, size: int) -> None:
        """Give the first `size` bytes memory, and give back what lies well beyond them."""
        size = self._whole(size)
        _unmap(self._device, self._address, self._ends, size)
        while (start := self._ends[-1]) < size:
            extent = min(size - start, self._largest_extent)
            address, length, handle = c_uint64(self._address + start), c_size_t(extent), c_uint64()
            call("cuMemCreate", byref(handle), length, _properties(self._device.index), c_uint64(0))
            try:
                call("cuMemMap", address, length, c_size_t(0), handle, c_uint64(0))
            finally:
                call("cuMemRelease", handle)  # the mapping keeps the memory
            try:
                access = (c_int * 3)(_ON_DEVICE, self._device.index, _READ_AND_WRITE)
                call("cuMemSetAccess", address, length, access, c_size_t(1))
            except OutOfMemoryError:  # for the page tables
                call("cuMemUnmap", address, length)
                raise
            self._ends.append(start + extent)

    def _whole(self, size: int) -> int:
        return max(size + -size % self._granule, self._granule)


def _unmap(device: torch.device, address: int, ends: list[int], kept: int) -> None:
    while len(ends) > 1 and ends[-2] >= kept:
        torch.cuda.default_stream(device).synchronize()  # where steps run
        end = ends.pop()
        call("cuMemUnmap", c_uint64(address + ends[-1]), c_size_t(end - ends[-1]))


def _free(device: torch.device, address: int, ends: list[int], size: int) -> None:
    _unmap(device, address, ends, 0)
    call("cuMemAddressFree", c_uint64(address), c_size_t(size))
