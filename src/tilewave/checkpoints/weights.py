"""Hands an architecture the tensors that it asks for, checked and on the device."""

import mmap
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from functools import partial
from itertools import groupby
from math import prod
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint, TensorInfo
from tilewave.errors import FallbackWarning, IgnoredWarning, ModelError
from tilewave.formats.codec import FLOAT_TYPES
from tilewave.formats.qtensor import QTensor, Stored, laid_out, over_blocks, planes_of, values_of
from tilewave.formats.table import Format
from tilewave.runtime.preference import Preference

# How matrices are held: as values of the model's type, packed in planes for a GPU, or as they lie in their file.
Layout = Literal["values", "planes", "file"]

_IN_LAYER = re.compile(r"(.*?\.)(\d+)\.")
_MOST_INTEGERS = 2**12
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
        layout: Layout,
        preference: Preference,
        read: Callable[[str], Stored] | None = None,
    ) -> None:
        # It is given each layer once that is loaded, and may move its weights elsewhere.
        self.place: Callable[[int, Any], Any] = lambda index, layer: layer
        self.checkpoint = checkpoint
        self.device = device
        self.dtype = dtype
        self.preference = preference  # for the decoder that is built from these weights
        self.layout = layout
        self._joins = layout != "file"
        self._read_stored = read or partial(checkpoint.read, device=device)
        self._prefix = ""
        self._asked: dict[str, tuple[int, Format]] = {}  # each tensor's parameters and format
        self._constants: set[str] = set()
        self._skipped: list[str] = []
        self._unpacked: set[str] = set()  # those that cannot stay packed, whatever their format
        self._reordered: set[str] = set()  # those whose layer puts its inputs in the order of their stored columns

    def __truediv__(self, name: str | int) -> Self:
        inner = copy(self)
        inner._prefix = f"{self._prefix}{name}."
        return inner

    def joining(self) -> Self:
        """A loader that joins matrices even if that takes them out of their file."""
        joining = copy(self)
        joining._joins = True
        return joining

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
        return self._values(name, dtype or self.dtype).reshape(shape)

    def integers(self, name: str) -> list[int]:
        """A short list of constants, which is read even on the meta device."""
        info, name = self.info(name), self._prefix + name
        if info is None or info.format is not None or len(info.shape) != 1 or info.shape[0] > _MOST_INTEGERS:
            raise ModelError(f"the weights of {self.checkpoint.description} lack {name}, as a short list of integers")
        self._constants.add(name)
        return cast(Tensor, self.checkpoint.read(name, torch.device("cpu"))).tolist()

    def indices(self, name: str, *shape: int, below: int) -> Tensor:
        """A table of int32 that count from 0."""
        info, name = self.info(name), self._prefix + name
        if info != TensorInfo(list(shape), None):
            raise ModelError(f"the weights of {self.checkpoint.description} lack {name}, as {list(shape)} integers")
        self._constants.add(name)
        table = cast(Tensor, self.checkpoint.read(name, torch.device("cpu")))
        if table.is_floating_point() or table.min() < 0 or table.max() >= below:
            raise ModelError(f"{name} must hold integers from 0 to {below - 1}")
        return table.to(self.device, torch.int32, copy=True)

    def mapped(self, name: str, rows: int, columns: int) -> tuple[QTensor, float]:
        """A matrix that stays in its file, and its scale. It does not count among the weights."""
        self._check(name, [rows, columns])
        name = self._prefix + name
        del self._asked[name]
        self._constants.add(name)
        if (scale := self.checkpoint.scale(name)) is not None and scale.numel() > 1:
            raise ModelError(f"{name} has a scale for each row; tilewave reads such a table with at most one")
        return self.checkpoint.mapped(name), 1.0 if scale is None else scale.item()

    def matrices(self, rows: Mapping[str, int], columns: int, stacked: int = 0) -> list[Stored]:
        """The named matrices, or stacks of that many. One with a scale is unpacked, so as to take it in."""
        self._unpacked.update(
            self._prefix + name for name in rows if self.checkpoint.scale(self._prefix + name) is not None
        )
        return self.scaled_matrices(rows, columns, stacked)[0]

    def input_orders(self, groups: list[list[str]]) -> Tensor | None:
        """For each group of matrices that read one input: the order in which they need it, as int32 [groups, inputs].

        Unless this was asked first, matrices whose columns are stored out of order are unpacked.
        """
        names = [[self._prefix + name for name in group] for group in groups]
        orders = [
            [order for name in group if (order := self.checkpoint.input_order(name)) is not None] for group in names
        ]
        if self.layout == "values" or not any(orders):
            return None
        for group, own in zip(names, orders, strict=True):
            if len(own) < len(group) or not all(torch.equal(order, own[0]) for order in own):
                message = "matrices that read one input in different orders are unpacked, and take more memory"
                warnings.warn(message, FallbackWarning, stacklevel=1)
                return None
        self._reordered.update(*names)
        return torch.stack([own[0] for own in orders]).to(self.device)

    def scaled_matrices(
        self, rows: Mapping[str, int], columns: int, stacked: int = 0
    ) -> tuple[list[Stored], Tensor | None]:
        """The rows of neighbours of one format are joined end to end. Those that stay packed may need a scale.

        The scales are float32, one for each row: [rows], or [stacked, rows].
        """
        leading = [stacked] if stacked else []
        shapes = {name: [*leading, count, columns] for name, count in rows.items()}
        for name, shape in shapes.items():
            self._check(name, shape)
        plain = {self._prefix + name for name in rows} - self._reordered
        self._unpacked.update(name for name in plain if self.checkpoint.input_order(name) is not None)
        runs: Iterator[tuple[Format | None, Iterator[str]]]
        runs = groupby(shapes, lambda name: self._kept_format(self._prefix + name))
        if not self._joins:
            runs = ((format, iter([name])) for format, names in runs for name in names)
        matrices = [self._joined({name: shapes[name] for name in names}, format) for format, names in runs]
        packed = (name for name in rows if self._kept_format(self._prefix + name))
        scales = {name: scale for name in packed if (scale := self.checkpoint.scale(self._prefix + name)) is not None}
        if not scales:
            return matrices, None
        ones = torch.ones(1, 1, device="cpu")
        by_row = [scales.get(name, ones).expand(stacked or 1, count) for name, count in rows.items()]
        return matrices, torch.cat(by_row, 1).reshape(*leading, -1).to(self.device)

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
    def is_quantized(self) -> bool:
        return any(format.fused for _, format in self._asked.values())

    @property
    def stored_bytes(self) -> int:
        return sum(format.nbytes(count) for count, format in self._asked.values())

    @property
    def loaded_bytes(self) -> int:
        sizes = ((count, self._kept_format(name)) for name, (count, _) in self._asked.items())
        return sum(format.nbytes(count) if format else count * self.dtype.itemsize for count, format in sizes)

    def report_the_rest(self) -> None:
        """After the architecture has taken its part: refuse what could change the logits, and mention the rest."""
        if settings := self.checkpoint.unused_settings():
            cause = f"has a setting that tilewave cannot apply: {settings[0]!r:.80}"
            raise ModelError(f"{self.checkpoint.description} {cause}")
        self.report_unused_tensors()

    def report_unused_tensors(self) -> None:
        description = self.checkpoint.description
        skipped, rest = tuple(self._skipped), self.checkpoint.tensors.keys() - self._asked - self._constants
        unused = sorted(name for name in rest if not name.endswith(_DERIVED) and not name.startswith(skipped))
        if unused and self.checkpoint.is_gguf:  # which holds only what its model computes with
            raise ModelError(f"{description} has a tensor that tilewave cannot use: {unused[0]!r:.80}")
        check_unused(description, unused, self._asked)

    def _kept_format(self, full_name: str) -> Format | None:
        format = self._asked[full_name][1]
        is_packed = format.fused or format.name == "f8_e4m3"
        is_kept = self.layout == "file" or (self.layout == "planes" and is_packed)
        return format if is_kept and full_name not in self._unpacked else None

    def _check(self, name: str, shape: list[int]) -> None:
        name = self._prefix + name
        info = self.checkpoint.info(name, shape)
        if info is None:
            raise ModelError(f"the weights of {self.checkpoint.description} lack {name}")
        if info.format is None:
            raise ModelError(f"{name} is quantized or holds integers; its type must be F16, BF16 or F32")
        if info.shape != shape:
            raise ModelError(f"{name} has shape {info.shape}; the model's configuration needs {shape}")
        self._asked[name] = prod(shape), info.format

    def _joined(self, shapes: Mapping[str, list[int]], format: Format | None) -> Stored:
        for name, shape in shapes.items():
            self._check(name, shape)
        whole = list(next(iter(shapes.values())))
        axis = max(len(whole) - 2, 0)
        whole[axis] = sum(shape[axis] for shape in shapes.values())
        if len(shapes) == 1 and self.device.type != "meta":
            return self._read(next(iter(shapes)), format)
        joined: Stored
        if format and self.layout == "file":
            raw = torch.empty(format.nbytes(prod(whole)), dtype=torch.uint8, device=self.device)
            joined = over_blocks(raw, format, whole)
        elif format:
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
        if format is None:
            return self._values(name, self.dtype)
        stored = self._read_stored(self._prefix + name)
        if self.layout != "file":
            return laid_out(stored, is_raw=False)
        if isinstance(stored, Tensor):
            stored = over_blocks(stored.to(FLOAT_TYPES[format.name]).view(torch.uint8), format, stored.shape)
        planes_of(stored)["raw"].flatten()[:: mmap.PAGESIZE].max()  # now, so that no token waits for the disk
        return stored

    def _values(self, name: str, dtype: torch.dtype) -> Tensor:
        stored, scale = self._read_stored(self._prefix + name), self.checkpoint.scale(self._prefix + name)
        if scale is not None:
            factors = scale[..., None] if len(stored.shape) == 3 else scale.view(-1, 1)
            stored = values_of(stored, torch.float32) * factors.to(stored.device)
        if (order := self.checkpoint.input_order(self._prefix + name)) is not None:
            stored = values_of(stored, torch.float32)[:, order.argsort().to(stored.device)]
        is_mapped = isinstance(stored, Tensor) and stored.is_cpu and stored.dtype == dtype
        return values_of(stored, dtype).to(self.device, copy=is_mapped)


def check_unused(description: str, unused: list[str], used: Collection[str]) -> None:
    """Of safetensors. Only a layer beyond the model's last, or a head for another task, cannot change the logits."""

    def part(name: str) -> str:
        layer = _IN_LAYER.match(name)
        return layer[0] if layer else name.partition(".")[0]

    layer_lists = {found[1] for name in used if (found := _IN_LAYER.match(name))}
    running = set(map(part, used))
    for name in unused:
        is_in_other_list = (found := _IN_LAYER.match(name)) and found[1] not in layer_lists
        if (name.partition(".")[0] if is_in_other_list else part(name)) in running:
            raise ModelError(f"{description} has a tensor that tilewave cannot use: {name!r:.80}")
    if unused:
        listed = ", ".join(f"{name:.80}" for name in unused[:3]) + (
            f" and {len(unused) - 3} more" if unused[3:] else ""
        )
        warnings.warn(f"the model does not use these parts of {description}: {listed}", IgnoredWarning, stacklevel=6)
