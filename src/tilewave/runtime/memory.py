"""Turns running out of memory into one line that says what was needed and what would help."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from tilewave.errors import OutOfMemoryError


def available(device: torch.device) -> int | None:
    """The bytes that can still be allocated, where that is known."""
    if device.type != "cuda":
        # Linux grants more than it has, and kills the process later.
        return psutil.virtual_memory().available + psutil.swap_memory().free if device.type == "cpu" else None
    free = torch.cuda.mem_get_info(device)[0]
    if torch.cuda.get_device_properties(device).is_integrated and not torch.version.hip:
        free = psutil.virtual_memory().available  # as on a DGX Spark, whose driver counts the page cache as used
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def allocating(what: str, size: int, device: torch.device, advice: str) -> Iterator[None]:
    """Guard a block that needs `size` bytes, or an unknown number if that is 0."""
    need = f" needs {size / 2**30:.2f} GiB" if size else ""
    if size and (free := available(device)) is not None and size > free:
        raise OutOfMemoryError(f"out of memory on {device}: {what}{need}, and {free / 2**30:.2f} GiB is free; {advice}")
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        exhausted = isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error))
        if not exhausted or isinstance(error, OutOfMemoryError):
            raise
        raise OutOfMemoryError(f"out of memory on {device}: {what}{need or ' does not fit'}; {advice}") from None
