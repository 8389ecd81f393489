"""Starts NVIDIA's driver while PyTorch is imported, which saves half a second."""

import ctypes
import re
from contextlib import suppress
from threading import Thread


def begin_starting(place: str | None) -> None:
    """`place` is PyTorch's name for a device, or None for its default."""
    if gpu := re.fullmatch(r"cuda(?::(\d{1,3}))?", place or "cuda"):
        Thread(target=_start, args=(int(gpu[1] or 0),), name="tilewave-driver").start()


def _start(index: int) -> None:
    """PyTorch makes the same calls later, and reports any failure then."""
    with suppress(OSError):  # no such driver
        cuda, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        if cuda.cuInit(0) == 0 and cuda.cuDeviceGet(ctypes.byref(device), index) == 0:
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)
