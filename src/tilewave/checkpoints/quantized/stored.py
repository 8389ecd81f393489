"""What the readers of quantized safetensors are given, and what they give."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewave.errors import ModelError
from tilewave.formats.qtensor import Stored
from tilewave.formats.table import Format


class Files:
    """The tensors of a checkpoint's files, by the names that they have there."""

    def __init__(self, homes: Mapping[str, Any], *, mmap: bool) -> None:
        self._homes, self._mmap = homes, mmap

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def kind(self, name: str) -> str:
        """Such as "BF16"."""
        return self._header(name).get_dtype()

    def shape(self, name: str) -> list[int]:
        return self._header(name).get_shape()

    def read(self, name: str, device: torch.device) -> Tensor:
        return self._homes[name].get_tensor(name).to(device, copy=not self._mmap)

    def modules_with(self, part: str, *kinds: str) -> list[str]:
        """Those that have a matrix of that name, of one of these kinds."""
        named = (name for name in self._homes if name.endswith(f".{part}"))
        return [name.rpartition(".")[0] for name in named if self.kind(name) in kinds and len(self.shape(name)) == 2]

    def expect(self, name: str, *shape: int) -> str:
        if self.shape(name) != list(shape):
            raise ModelError(f"{name} has shape {self.shape(name)}; to match its weight it must be {list(shape)}")
        return name

    def _header(self, name: str) -> Any:
        if name not in self._homes:
            raise ModelError(f"the quantized weights lack {name}")
        return self._homes[name].get_slice(name)


@dataclass(frozen=True)
class Weight:
    name: str  # that it would have unquantized
    parts: tuple[str, ...]  # the tensors that it is made of
    shape: list[int]
    format: Format
    read: Callable[[torch.device], Stored]
    scale: Callable[[], Tensor] | None = None  # as `Checkpoint.scale` gives it
    input_order: Callable[[], Tensor] | None = None  # as `Checkpoint.input_order` gives it
    unpacked_for: str = ""  # what no packed format can hold, if it is read as float32


def fields_of(words: Tensor, bits: int) -> Tensor:
    """The numbers that each integer of the last axis holds, lowest bits first, as uint8."""
    whole = words.contiguous().view(torch.uint8)
    return whole if bits == 8 else torch.stack([whole & 15, whole >> 4], -1).flatten(-2)
