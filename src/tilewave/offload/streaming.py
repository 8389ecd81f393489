"""For a prompt, weights pass through two buffers on the GPU: the next module's arrive while this one's are used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

Copy = Callable[[Tensor], None]  # of one module's weights into a buffer


class _Arrival(NamedTuple):
    copy: Copy
    buffer: int
    event: Any


class Streamer:
    def __init__(self, size: int, device: torch.device, memory: Tensor | None = None) -> None:
        """`memory` is bytes that it may use in place of its own."""
        memory = torch.empty(2 * size, dtype=torch.uint8, device=device) if memory is None else memory
        self.buffers = memory[: 2 * size].view(2, size)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._coming: _Arrival | None = None
        self._last_buffer = 0

    def take(self, copy: Copy, following: Copy | None) -> int:
        """The buffer that has a module's weights, until the next call. Those of the `following` one then set out."""
        if self._coming is None or self._coming.copy != copy:
            self._coming = self._begin(copy)
        buffer = self._coming.buffer
        self._arrive()
        self._coming = self._begin(following) if following else None
        return buffer

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """A CUDA graph must not end with a copy under way."""
        try:
            yield
        finally:
            self._arrive()

    def _begin(self, copy: Copy) -> _Arrival:
        buffer = self._last_buffer = 1 - self._last_buffer
        if self._stream is None:
            copy(self.buffers[buffer])
            return _Arrival(copy, buffer, None)
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))  # which has that buffer's last reader
        with torch.cuda.stream(self._stream):
            copy(self.buffers[buffer])
        return _Arrival(copy, buffer, self._stream.record_event())

    def _arrive(self) -> None:
        coming, self._coming = self._coming, None
        if coming and self._stream:
            torch.cuda.current_stream(self._stream.device).wait_event(coming.event)
