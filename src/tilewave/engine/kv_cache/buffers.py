"""Tensors whose first axis grows and shrinks, and keeps its contents."""

from typing import Protocol

import torch
from torch import Tensor

from tilewave.runtime import virtual_memory


class Buffer(Protocol):
    tensor: Tensor

    def resize(self, rows: int) -> None:
        """New rows are zero."""


class CopiedBuffer:
    """Each new size is a new tensor, so CUDA graphs that hold the old address must be captured again."""

    def __init__(self, empty: Tensor) -> None:
        self.tensor = empty

    def resize(self, rows: int) -> None:
        resized = self.tensor.new_zeros(rows, *self.tensor.shape[1:])
        kept = min(rows, len(self.tensor))
        resized[:kept] = self.tensor[:kept]
        self.tensor = resized


class MappedBuffer:
    """The tensor has `capacity` rows and never moves. Only its first rows have memory behind them."""

    def __init__(self, empty: Tensor, capacity: int) -> None:
        self._row_bytes = row_bytes(empty)
        self._range = virtual_memory.AddressRange(capacity * self._row_bytes, empty.device)
        self._bytes = torch.as_tensor(self._range, device=empty.device)
        self._rows = 0
        self.tensor = self._bytes.view(empty.dtype).view(capacity, *empty.shape[1:])

    def resize(self, rows: int) -> None:
        self._range.back(rows * self._row_bytes)
        self._bytes[self._rows * self._row_bytes : rows * self._row_bytes].zero_()
        self._rows = rows


def row_bytes(tensor: Tensor) -> int:
    return tensor.shape[1:].numel() * tensor.itemsize
