"""How a model keeps its keys and values."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tilewave.errors import InvalidValueError
from tilewave.formats.codec import FLOAT_TYPES
from tilewave.formats.qtensor import QTensor, Stored
from tilewave.formats.table import CACHE_FORMATS, Format, named
from tilewave.runtime.buffer import FLOATS, type_name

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


@dataclass(frozen=True)
class Caching:
    """Formats under 8 bits hold rotated heads: a mixer spreads an outlier channel, which would drown its block."""

    formats: tuple[Format, Format]
    dtype: torch.dtype  # of attention's queries
    k_mixer: Tensor | None  # applied to Q too, which leaves Q.K as it was
    v_mixer: Tensor | None  # its own inverse, so applying it to attention's output undoes it
    fused: bool = True  # False runs plain attention, on one sequence

    @classmethod
    def of(cls, given: list[Format | None], head_size: int, dtype: torch.dtype, device: torch.device) -> Self:
        """A format that is not given is the type of the other one, or else the model's."""
        attention = float_type([format for format in given if format]) or dtype
        k, v = (format or cache_format("dtype", attention) for format in given)
        for format in (k, v):
            if head_size % format.block:
                raise InvalidValueError(
                    f"a {format.name} cache needs a head size that is a multiple of {format.block}, and this model's "
                    f"is {head_size}; use f8_e4m3"
                )
        k_mixer, v_mixer = (_hadamard(head_size).to(device, dtype) if 0 < f.bits < 8 else None for f in (k, v))
        return cls((k, v), attention, k_mixer, v_mixer)

    def bytes_for(self, values: int) -> int:
        return sum(values // format.block * format.size for format in self.formats)

    def new(self, shape: tuple[int, ...], device: torch.device) -> list[Stored]:
        """One layer's K and V pages."""
        return [
            QTensor.zeros(shape, format.name, device=device)
            if format.fused
            else torch.zeros(shape, dtype=FLOAT_TYPES[format.name], device=device)
            for format in self.formats
        ]


def _hadamard(size: int) -> Tensor:
    """Orthonormal, in blocks of the largest power of two that divides the size."""
    matrix = torch.ones(1, 1, device="cpu")
    while size % (2 * len(matrix)) == 0:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu"), matrix)
    return torch.block_diag(*[matrix / len(matrix) ** 0.5] * (size // len(matrix)))
