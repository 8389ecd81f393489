"""How much memory a device has left, and one line that says what was needed when it runs out."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import psutil
import torch

from tilewave.errors import OutOfMemoryError
from tilewave.runtime.compat.pytorch import empty_pinned_cache

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The folder, the files of the limit and the use, and the prefix of the keys in memory.stat.
_CGROUP_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "", "memory.max", "memory.current", ""
_EXHAUSTED = re.compile("out of memory|allocate memory|STATUS_ALLOC_FAILED")


class Elastic(Protocol):
    """What makes use of the memory that the KV cache does not need yet."""

    @property
    def nbytes(self) -> int:
        """What it can give back."""

    @property
    def mapped_bytes(self) -> int:
        """All its memory that PyTorch does not count."""

    def resize(self, nbytes: int) -> None:
        """To at most that."""


def shares_host_memory(device: torch.device) -> bool:
    """As on a CPU, a Strix Halo or a DGX Spark."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).is_integrated)
    return device.type in ("cpu", "mps")


def on_host() -> int:
    """The bytes that are left, within a container's limit. Linux grants more, and kills the process later."""
    return min([psutil.virtual_memory().available + psutil.swap_memory().free, *_left_in_cgroups()])


def _left_in_cgroups() -> Iterator[int]:
    """Under each limit that holds for this process. Cached files count as free, since the kernel can drop them."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit_file, use_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / root / level for level in (group, *group.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such level inside a container, or the limit is "max"
                continue
            yield max(
                limit - used + sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")), 0
            )


def unreserved(device: torch.device) -> int | None:
    """The bytes that neither PyTorch nor another program holds, where that is known."""
    if device.type in ("cpu", "mps"):
        return on_host()
    if device.type != "cuda":
        with suppress(RuntimeError, ValueError):  # not every kind of device tells
            return torch.accelerator.get_memory_info(device)[0]
        return None
    if shares_host_memory(device) and not torch.version.hip:
        return on_host()  # as on a DGX Spark, whose driver counts the page cache as used
    return torch.cuda.mem_get_info(device)[0]


def reserved(device: torch.device) -> int:
    """The bytes that PyTorch holds on a GPU."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def available(device: torch.device) -> int | None:
    """The bytes that PyTorch can still allocate, where that is known."""
    free = unreserved(device)
    if free is None or device.type != "cuda":
        return free
    return free + reserved(device) - torch.cuda.memory_allocated(device)


def release_unused(device: torch.device) -> None:
    """Hand back what the allocators keep for reuse, as after a model has been closed."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        empty_pinned_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def in_words(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


@contextmanager
def allocating(what: str, size: int, device: torch.device, advice: str) -> Iterator[None]:
    """Guard a block that needs `size` bytes, or an unknown number if that is 0."""
    need = f" needs {in_words(size)}" if size else ""
    if size and (free := available(device)) is not None and size > free:
        raise OutOfMemoryError(f"out of memory on {device}: {what}{need}, and {in_words(free)} is free; {advice}")
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, OutOfMemoryError) or not is_exhaustion(error):
            raise
        raise OutOfMemoryError(f"out of memory on {device}: {what}{need or ' does not fit'}; {advice}") from None


@contextmanager
def unless_it_runs_out() -> Iterator[None]:
    """For a block that may be left undone if there is no memory for it."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_exhaustion(error):
            raise


def is_exhaustion(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error))))
