"""What each layer keeps of the tokens that it has seen."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tilewave.errors import IgnoredWarning, InvalidValueError
from tilewave.formats.codec import FLOAT_TYPES
from tilewave.formats.qtensor import QTensor, Stored, each_plane, planes_of
from tilewave.formats.table import CACHE_FORMATS, Format, named
from tilewave.layers.batch import Batch, Pages
from tilewave.layers.rotary import Rotary
from tilewave.runtime.tensor_spec import FLOATS, type_name

PAGE_SIZE = 16

_SPELLINGS = {type_name(dtype): name for name, dtype in FLOAT_TYPES.items()}


def cache_format(argument: str, name: Any) -> Format:
    choices = ("f32", "f16", "bf16", *CACHE_FORMATS)
    spelled = str(name).lower().removeprefix("torch.")
    if _SPELLINGS.get(spelled, spelled) not in choices:
        raise InvalidValueError(f"{argument} is {name!r}; it must be one of {', '.join(choices)}")
    return named(_SPELLINGS.get(spelled, spelled))


def float_type(formats: list[Format]) -> torch.dtype | None:
    """The type that attention must compute in, if the formats fix it."""
    types = {FLOAT_TYPES.get(format.name) for format in formats} & set(FLOATS)
    if len(types) > 1:
        raise InvalidValueError("k_format and v_format are different floating-point types; they must be the same one")
    return types.pop() if types else None


class SideRows(NamedTuple):
    """A row beside the keys and values for each token, or for each block of tokens. They are never quantized.

    A block's row lies in the page where the block ends, and stays when a sliding window has passed it.
    """

    size: int
    block: int

    @property
    def page_shape(self) -> tuple[int, ...]:
        return max(PAGE_SIZE // self.block, 1), 1, self.size


class PagedKV(NamedTuple):
    """Keys and values of each token. The layer gets a `Cache`."""

    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary
    window: int | None = None  # the tokens that it needs, if not all
    latent_size: int = 0  # if the values are that many leading channels of the keys
    side_rows: tuple[SideRows, ...] = ()


class SharedKV(NamedTuple):
    """Nothing. The layer gets the `Cache` of an earlier one."""

    layer: int


class RecurrentState(NamedTuple):
    """Tensors of these shapes for each sequence. The layer gets a list of them, each float32 [slots, *shape]."""

    shapes: tuple[tuple[int, ...], ...]


CacheSpec = PagedKV | SharedKV | RecurrentState


@dataclass(frozen=True)
class CacheFormat:
    k: Format
    v: Format
    dtype: torch.dtype  # of attention's queries
    plain_attention: bool = False  # unfused, and for one sequence: the yardstick of `bench -fa 0`

    @classmethod
    def of(cls, k: Format | None, v: Format | None, specs: Sequence[CacheSpec], dtype: torch.dtype) -> Self:
        """A format that is not given is the type of the other one, or else the model's."""
        dtype = float_type([format for format in (k, v) if format]) or dtype
        chosen = cls(k or cache_format("dtype", dtype), v or cache_format("dtype", dtype), dtype)
        paged = [spec for spec in specs if isinstance(spec, PagedKV)]
        if v and v != chosen.k and any(spec.latent_size for spec in paged):
            message = (
                f"this model's cache has no values apart from its keys, so all of it is {chosen.k.name}, not {v.name}"
            )
            warnings.warn(message, IgnoredWarning, stacklevel=3)
        for spec in paged:
            for format in (chosen.k,) if spec.latent_size else (chosen.k, chosen.v):
                if spec.head_size % format.block or spec.latent_size % format.block:
                    raise InvalidValueError(
                        f"a {format.name} cache needs a head size that is a multiple of {format.block}, and this "
                        f"model's is {spec.head_size}; use f8_e4m3"
                    )
        return chosen

    def page_bytes(self, spec: PagedKV) -> tuple[int, int]:
        """Those that a sliding window lets go of, and those that last."""
        values, sizes = PAGE_SIZE * spec.kv_heads * spec.head_size, [0, 0]
        sizes[not spec.window] = self.k.nbytes(values) + (0 if spec.latent_size else self.v.nbytes(values))
        for rows in spec.side_rows:
            sizes[not spec.window or rows.block > 1] += prod(rows.page_shape) * self.dtype.itemsize
        return sizes[0], sizes[1]


class Cache:
    """One layer's pages. Formats under 8 bits hold rotated heads, so that no outlier channel drowns its block."""

    def __init__(
        self, spec: PagedKV, format: CacheFormat, slides: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spec = spec
        self.format = format
        self.slides = slides  # whether its pages are those of a window
        shape, v_format = (0, PAGE_SIZE, spec.kv_heads, spec.head_size), format.k if spec.latent_size else format.v
        self.k = _zeros(shape, format.k, device)
        self.v = _zeros(shape, v_format, device)
        self.side_rows = [
            torch.zeros(0, *rows.page_shape, dtype=format.dtype, device=device) for rows in spec.side_rows
        ]
        # K's is applied to Q too, which leaves Q.K as it was. V's is its own inverse, and is undone after attention.
        sizes = (spec.latent_size, spec.head_size - spec.latent_size) if spec.latent_size else (spec.head_size,)
        self.k_hadamard = _hadamard(sizes, dtype, device) if 0 < format.k.bits < 8 else None
        self.v_hadamard = _hadamard(sizes[:1], dtype, device) if 0 < v_format.bits < 8 else None

    def unrotated(self, out: Tensor) -> Tensor:
        """Attention's result, as if V had not been rotated."""
        return out if self.v_hadamard is None else out @ self.v_hadamard

    def pages(self, batch: Batch) -> Pages:
        return batch.window_pages if self.slides else batch.pages

    def planes(self, sliding: bool) -> list[Tensor]:
        """The tensors that hold its window's pages, or the others. Each has a row for every page."""
        main = ((self.k,) if self.spec.latent_size else (self.k, self.v)) if sliding == self.slides else ()
        planes = [plane for stored in main for plane in planes_of(stored).values()]
        return planes + [self.side_rows[index] for index in self._side_rows_in(sliding)]

    def take_planes(self, planes: Iterator[Tensor], sliding: bool) -> None:
        """The next ones, in the order of `planes`."""
        if sliding == self.slides:
            self.k = each_plane(self.k, lambda _: next(planes))
            latent_size = self.spec.latent_size
            self.v = self.k[..., :latent_size] if latent_size else each_plane(self.v, lambda _: next(planes))
        for index in self._side_rows_in(sliding):
            self.side_rows[index] = next(planes)

    def _side_rows_in(self, sliding: bool) -> list[int]:
        return [index for index, rows in enumerate(self.spec.side_rows) if sliding == (self.slides and rows.block == 1)]


def _zeros(shape: tuple[int, ...], format: Format, device: torch.device) -> Stored:
    if format.fused:
        return QTensor.zeros(shape, format.name, device=device)
    return torch.zeros(shape, dtype=FLOAT_TYPES[format.name], device=device)


@cache
def _hadamard(sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Orthonormal. Each part of the channels has blocks of the largest power of two that divides its size."""
    blocks = []
    for size in filter(None, sizes):
        matrix = torch.ones(1, 1, device="cpu")
        while size % (2 * len(matrix)) == 0:
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu"), matrix)
        blocks += [matrix / len(matrix) ** 0.5] * (size // len(matrix))
    return torch.block_diag(*blocks).to(device, dtype).T  # it is symmetric, and a CPU's matmul reads it by columns
