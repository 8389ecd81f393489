"""Reads the next tensors while the last are being repacked."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.formats.qtensor import Stored

_THREADS = 3  # and as many tensors ahead


@contextmanager
def read_ahead(checkpoint: Checkpoint, names: Sequence[str], device: torch.device) -> Iterator[Callable[[str], Stored]]:
    """A function that reads a tensor. It is fastest if they are asked for in the order of `names`."""
    if device.type != "cuda":  # where reading already takes every core
        yield lambda name: checkpoint.read(name, device)
        return
    stream, coming = torch.cuda.current_stream(device), iter(names)
    begun: dict[str, Future[Stored]] = {}

    def fetch(name: str) -> Stored:
        with torch.cuda.stream(stream):
            return checkpoint.read(name, device)

    def read(name: str) -> Stored:
        while len(begun) < _THREADS and (later := next(coming, None)):
            begun[later] = pool.submit(fetch, later)
        return begun.pop(name).result() if name in begun else fetch(name)

    with ThreadPoolExecutor(_THREADS, "tilewave-reader") as pool:
        yield read
