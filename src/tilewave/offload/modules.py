"""Finds the matmuls in a layer, and lays their tensors out in one block of bytes."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, Generic, TypeVar

from torch import Tensor

from tilewave.formats.qtensor import QTensor, each_plane
from tilewave.layers.experts import Experts
from tilewave.layers.linear import Linear

Module = TypeVar("Module", bound=Linear | Experts)

_ALIGNMENT = 256


def rebuilt(whole: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to each part of those `kinds`, through records, lists, dicts and bound keywords."""
    if isinstance(whole, kinds):
        return change(whole)
    if isinstance(whole, partial):
        keywords = rebuilt(whole.keywords, kinds, change)
        return whole if keywords is whole.keywords else partial(whole.func, *whole.args, **keywords)
    if isinstance(whole, dict):
        old = whole
    elif is_dataclass(whole):
        old = {field.name: getattr(whole, field.name) for field in fields(whole)}
    else:
        old = dict(enumerate(whole)) if isinstance(whole, list | tuple) else {}
    new = {key: rebuilt(part, kinds, change) for key, part in old.items()}
    if all(new[key] is part for key, part in old.items()):
        return whole
    if isinstance(whole, list | tuple):
        return getattr(whole, "_make", type(whole))(new.values())
    return new if isinstance(whole, dict) else replace(whole, **new)


def parts_of(whole: Any, kinds: Any) -> list[Any]:
    found: list[Any] = []

    def note(part: Any) -> Any:
        found.append(part)
        return part

    rebuilt(whole, kinds, note)
    return found


def with_planes(module: Module, change: Callable[[Tensor], Tensor]) -> Module:
    return rebuilt(module, Tensor | QTensor, lambda stored: each_plane(stored, change))


def planes_in(module: Module) -> list[Tensor]:
    found: list[Tensor] = []

    def note(plane: Tensor) -> Tensor:
        found.append(plane)
        return plane

    with_planes(module, note)
    return found


def _on_meta(plane: Tensor) -> Tensor:
    return plane.new_empty(plane.shape, device="meta")


class Packing(Generic[Module]):
    """A module's planes end to end. Each of `Experts` has a row for every expert, or for that many `rows`."""

    def __init__(self, module: Module, rows: int | None = None) -> None:
        self.module: Module = with_planes(module, _on_meta)
        planes = planes_in(self.module)
        self._shapes: list[tuple[int, ...]] = [
            plane.shape if rows is None else (rows, *plane.shape[1:]) for plane in planes
        ]
        self._sizes = [prod(shape) * one.itemsize for shape, one in zip(self._shapes, planes, strict=True)]
        self.row_sizes = [prod(plane.shape[1:]) * plane.itemsize for plane in planes]
        *self.starts, self.size = accumulate((size + -size % _ALIGNMENT for size in self._sizes), initial=0)

    def over(self, block: Tensor) -> Module:
        """The module, with views of these bytes for its tensors. A matrix of bytes has an expert in each row."""
        places = zip(self.starts, self._sizes, self._shapes, strict=True)

        def view(plane: Tensor) -> Tensor:
            start, size, shape = next(places)
            return (
                block[..., start : start + size]
                .view(plane.dtype)
                .view(len(block) if block.ndim > 1 else shape[0], *shape[1:])
            )

        return with_planes(self.module, view)

    def fill(self, block: Tensor, module: Module) -> None:
        for target, source in zip(planes_in(self.over(block)), planes_in(module), strict=True):
            target.copy_(source)
