"""Turns running out of memory into one line that says what was needed and what would help."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from tilewave.errors import OutOfMemoryError


def available(device: torch.device) -> int | None:
    """The bytes that can still be allocated, where that is known."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    if device.type == "cpu":  # Linux grants more than it has, and kills the process later
        with suppress(OSError):
            sizes = re.findall(r"^(?:MemAvailable|SwapFree):\s+(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
            return 1024 * sum(map(int, sizes)) or None
    return None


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
