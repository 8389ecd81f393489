"""Hands an architecture the tensors that it asks for, checked and on the device."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from itertools import groupby
from math import prod
from typing import Self

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint, TensorInfo
from tilewave.errors import IgnoredWarning, ModelError
from tilewave.formats.qtensor import QTensor, Stored, values_of
from tilewave.formats.table import Format

_IN_LAYER = re.compile(r"(.*?\.)(\d+)\.")
_DERIVED = "rotary_emb.inv_freq"  # old checkpoints store this, which follows from the config


class WeightLoader:
    """On the meta device it reads nothing. A first pass there checks a checkpoint before anything is allocated.

    `weights / "mlp"` is a loader for the names under that prefix.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        *,
        keep_quantized: bool,
        backend: str | None,
        read: Callable[[str], Stored] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.dtype = dtype
        self.backend = backend  # for the layers that are built from these weights
        self._keep_quantized = keep_quantized
        self._read_stored = read or partial(checkpoint.read, device=device)
        self._prefix = ""
        self._asked: dict[str, tuple[int, Format]] = {}  # each tensor's parameters and format
        self._skipped: list[str] = []

    def __truediv__(self, name: str | int) -> Self:
        inner = copy(self)
        inner._prefix = f"{self._prefix}{name}."
        return inner

    def rename(self, *, gguf: Mapping[str, str] | None = None, safetensors: Mapping[str, str] | None = None) -> None:
        """For the tensors that each type of file does not call what the layers do."""
        self.checkpoint.rename((gguf if self.checkpoint.is_gguf else safetensors) or {})

    def skip(self, *modules: str) -> None:
        """Tensors that a checkpoint may hold, and that the logits do not depend on."""
        self._skipped.extend(f"{self._prefix}{module}." for module in modules)

    def info(self, name: str) -> TensorInfo | None:
        return self.checkpoint.tensors.get(self._prefix + name)

    def has(self, name: str) -> bool:
        return self._prefix + name in self.checkpoint.tensors

    def vector(self, sizes: Mapping[str, int]) -> Tensor:
        """The named vectors, end to end."""
        return values_of(self._joined({name: [size] for name, size in sizes.items()}, None), self.dtype)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Plain values, by default in the model's type. The file's axes of length 1 may differ."""
        info = self.info(name)
        alike = info and [size for size in info.shape if size != 1] == [size for size in shape if size != 1]
        self._check(name, info.shape if info and alike else list(shape))
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return values_of(self._read_stored(self._prefix + name), dtype or self.dtype).to(self.device).reshape(shape)

    def matrices(self, rows: Mapping[str, int], columns: int, stacked: int = 0) -> list[Stored]:
        """The named matrices, or stacks of that many, with the rows of neighbours of one format joined end to end."""
        shapes = {name: [*[stacked] * (stacked > 0), count, columns] for name, count in rows.items()}
        runs = groupby(shapes, lambda name: self._kept_format(self._check(name, shapes[name])))
        return [self._joined({name: shapes[name] for name in names}, format) for format, names in runs]

    @property
    def names(self) -> list[str]:
        """In the order that they were asked for."""
        return list(self._asked)

    def layer_weights(self) -> dict[int, tuple[tuple[str, int, str], ...]]:
        """The name, parameters and format of each weight of each layer."""
        layers = defaultdict(list)
        for name, (count, format) in self._asked.items():
            if found := _IN_LAYER.match(name):
                layers[int(found[2])].append((name[found.end() :], count, format.name))
        return {layer: tuple(weights) for layer, weights in layers.items()}

    @property
    def parameters(self) -> int:
        return sum(count for count, _ in self._asked.values())

    @property
    def stored_bytes(self) -> int:
        return sum(format.nbytes(count) for count, format in self._asked.values())

    @property
    def loaded_bytes(self) -> int:
        sizes = ((count, self._kept_format(format)) for count, format in self._asked.values())
        return sum(format.nbytes(count) if format else count * self.dtype.itemsize for count, format in sizes)

    def report_the_rest(self) -> None:
        """Once the architecture has asked for all it needs: refuse or mention what would be lost."""
        description = self.checkpoint.description
        skipped, rest = tuple(self._skipped), self.checkpoint.tensors.keys() - self._asked
        unused = sorted(name for name in rest if not name.endswith(_DERIVED) and not name.startswith(skipped))
        modules = {name.rpartition(".")[0] for name in self._asked}
        for name in unused:
            # A GGUF file holds only what its model computes with. A tensor beside a weight, such as a scale, alters it.
            if self.checkpoint.is_gguf or name.rpartition(".")[0] in modules:
                raise ModelError(f"{description} has a tensor that tilewave cannot use: {name!r:.80}")
        warn_of_unused(description, unused + self.checkpoint.unused_settings())

    def _kept_format(self, format: Format) -> Format | None:
        return format if self._keep_quantized and (format.fused or format.name == "f8_e4m3") else None

    def _check(self, name: str, shape: list[int]) -> Format:
        name = self._prefix + name
        info = self.checkpoint.info(name, shape)
        if info is None:
            raise ModelError(f"the weights of {self.checkpoint.description} lack {name}")
        if info.format is None:
            raise ModelError(f"{name} is quantized or holds integers; its type must be F16, BF16 or F32")
        if info.shape != shape:
            raise ModelError(f"{name} has shape {info.shape}; the model's configuration needs {shape}")
        self._asked[name] = prod(shape), info.format
        return info.format

    def _joined(self, shapes: Mapping[str, list[int]], format: Format | None) -> Stored:
        for name, shape in shapes.items():
            self._check(name, shape)
        whole = list(next(iter(shapes.values())))
        axis = max(len(whole) - 2, 0)
        whole[axis] = sum(shape[axis] for shape in shapes.values())
        if len(shapes) == 1 and self.device.type != "meta":
            return self._read(next(iter(shapes)), format)
        joined: Stored
        if format:
            joined = QTensor.zeros(whole, format.name, device=self.device)
        else:
            joined = torch.empty(whole, dtype=self.dtype, device=self.device)
        if self.device.type != "meta":
            first = 0
            for name, shape in shapes.items():
                rows = (*[slice(None)] * axis, slice(first, first + shape[axis]))
                joined[rows] = self._read(name, format)  # type: ignore[assignment]
                first += shape[axis]
        return joined

    def _read(self, name: str, format: Format | None) -> Stored:
        tensor = self._read_stored(self._prefix + name)
        return tensor if format else values_of(tensor, self.dtype).to(self.device)


def warn_of_unused(description: str, names: list[str]) -> None:
    if names:
        listed = ", ".join(f"{name:.80}" for name in names[:3]) + (f" and {len(names) - 3} more" * (len(names) > 3))
        warnings.warn(f"the model does not use these parts of {description}: {listed}", IgnoredWarning, stacklevel=5)
