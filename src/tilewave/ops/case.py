"""A named input with its right answer. The same cases feed the tests and the commands that check, time and audit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Trial:
    """A case's tensors on one device."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    error: Callable[[Any], float]  # of the function's result, as an NMSE
    limit: float

    def run(self, backend: str | None = None) -> Any:
        return self.function(*self.args, **self.kwargs, backend=backend)


class Case(Protocol):
    @property
    def op(self) -> str: ...

    @property
    def name(self) -> str: ...

    def build(self, device: torch.device) -> Trial:
        """Make the inputs. On the "meta" device this is instant at any size."""


def nmse(got: Tensor, want: Tensor) -> float:
    """ggml's measure: squared error over squared truth. Infinities must match, and a NaN is infinitely wrong."""
    got, want = got.cpu().double(), want.cpu().double()
    wrong = float(torch.where(got == want, 0.0, got - want).square().sum())
    if wrong == 0 or not math.isfinite(wrong):
        return wrong and math.inf
    size = float(want.nan_to_num(0, 0, 0).square().sum())
    return wrong / size if size else math.inf


class Random:
    """Seeded inputs for one device."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self.host = torch.Generator().manual_seed(seed)
        self._source = torch.Generator(device).manual_seed(seed) if device.type == "cuda" else self.host

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self.device)
        drawn = dtype if dtype.itemsize > 1 else torch.float16
        values = torch.randn(shape, dtype=drawn, device=self._source.device, generator=self._source)
        return values.to(dtype).to(self.device)

    def indices(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.as_tensor(values).to(self.device, dtype)
