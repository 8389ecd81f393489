"""Presents the public ops to `torch.compile`, as opaque operators under `torch.ops.tilewave`.

An eager call never comes here: PyTorch's dispatcher would add to every call's time.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewave.errors import NO_BACKWARD, UnsupportedError
from tilewave.formats import codec
from tilewave.formats.qtensor import QTensor, Stored, planes_of
from tilewave.formats.table import named

_LIBRARY = torch.library.Library("tilewave", "DEF")


class Kind(NamedTuple):
    """How an argument of one Python type crosses the dispatcher, which knows only tensors, numbers and strings."""

    schema: str  # with {0} for the name, and {1} for the mark of a tensor that is written
    flatten: Callable[[Any], tuple[Any, ...]] = lambda value: (value,)
    restore: Callable[..., Any] = lambda value: value


def _flatten_stored(value: Stored | None) -> tuple[list[Tensor], str | None]:
    if isinstance(value, QTensor):
        return list(planes_of(value).values()), value.format
    return [] if value is None else [value], None


def _restore_stored(planes: list[Tensor], name: str | None) -> Stored | None:
    if name is None:
        return planes[0] if planes else None
    geometry = codec.geometry(named(name), is_raw=len(planes) == 1)
    return QTensor(named(name), dict(zip(geometry, planes, strict=True)))


KINDS: dict[Any, Kind] = {
    Tensor: Kind("Tensor{1} {0}"),
    Tensor | None: Kind("Tensor{1}? {0}"),
    Sequence[Tensor] | Tensor: Kind("Tensor[] {0}", lambda parts: (list(parts),)),
    **dict.fromkeys(
        (QTensor, Stored, Stored | None), Kind("Tensor{1}[] {0}, str? {0}_format", _flatten_stored, _restore_stored)
    ),
    float | Tensor: Kind(
        "float {0}, Tensor? {0}_tensor",
        lambda factor: (1.0, factor) if isinstance(factor, Tensor) else (factor, None),
        lambda number, tensor: number if tensor is None else tensor,
    ),
    bool: Kind("bool {0}"),
    float: Kind("float {0}"),
    float | None: Kind("float? {0}"),
    int: Kind("SymInt {0}"),
    int | None: Kind("SymInt? {0}"),
    str | None: Kind("str? {0}"),
    tuple[int, int]: Kind("SymInt[] {0}", lambda pair: (list(pair),)),
}


class Compiled:
    """A function's operator, with a schema made from its annotations.

    `results` names what the function returns, and `allocate` makes those from its arguments, unfilled. An argument
    with a result's name receives that result. `writes` names any other argument that is changed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        results: Sequence[str] = (),
        allocate: Callable[..., Any] = lambda **_: None,
        writes: Sequence[str] = (),
    ) -> None:
        name, self._results = function.__name__, tuple(results)
        self._kinds = {
            parameter: KINDS[p.annotation] for parameter, p in inspect.signature(function).parameters.items()
        }
        written = [parameter for parameter in self._kinds if parameter in (*results, *writes)]
        marks = {parameter: f"({letter}!)" for parameter, letter in zip(written, "abc", strict=False)}
        inputs = ", ".join(
            kind.schema.format(parameter, marks.get(parameter, "")) for parameter, kind in self._kinds.items()
        )
        _LIBRARY.define(f"{name}({inputs}) -> ({', '.join(['Tensor'] * len(results))})")
        _LIBRARY.impl(name, self._flat(function), "CompositeExplicitAutograd")

        def fake(**arguments: Any) -> Any:
            if any(arguments[parameter] is not None for parameter in written):
                from tilewave.runtime.compat.inductor import mend_view_offsets  # which takes seconds to import

                mend_view_offsets()
            return allocate(**arguments)

        torch.library.register_fake(f"tilewave::{name}", self._flat(fake), lib=_LIBRARY)
        self._operator = getattr(torch.ops.tilewave, name).default

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The call that `torch.compile` traces. It takes the function's arguments, and any that is left out is None."""
        arguments = dict(zip(self._kinds, args, strict=False)) | kwargs
        flat = [part for name, kind in self._kinds.items() for part in kind.flatten(arguments.get(name))]
        wanting: list[Tensor] = []
        returned = self._operator(*[_detached(part, wanting) for part in flat])
        if not self._results:
            return None
        results = []
        for name, new in zip(self._results, (returned,) if len(self._results) == 1 else returned, strict=True):
            result = new if arguments.get(name) is None else arguments[name]
            results.append(_NoBackward.apply(result, wanting[0]) if wanting and torch.is_grad_enabled() else result)
        return results[0] if len(results) == 1 else tuple(results)

    def _flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """An operator returns a fixed count of new tensors, so an empty one stands for any that was not made."""
        kinds = [(name, kind.restore, kind.schema.count(",") + 1) for name, kind in self._kinds.items()]

        def call(*flat: Any) -> Any:
            arguments, place = {}, 0
            for name, restore, count in kinds:
                arguments[name] = restore(*flat[place : place + count])
                place += count
            returned = function(**arguments)
            made = list(returned) if isinstance(returned, tuple) else [returned]
            results = [
                made[index] if index < len(made) and arguments.get(name) is None else made[0].new_empty(0)
                for index, name in enumerate(self._results)
            ]
            return tuple(results) if len(results) > 1 else results[0] if results else None

        return call


def _detached(part: Any, wanting: list[Tensor]) -> Any:
    if isinstance(part, list):
        return [_detached(member, wanting) for member in part]
    if isinstance(part, Tensor) and part.requires_grad:
        wanting.append(part)
        return part.detach()
    return part


def _refuse(gradient: Tensor, source: Tensor) -> Tensor:
    raise UnsupportedError(NO_BACKWARD)


_LIBRARY.define("no_backward(Tensor gradient, Tensor source) -> Tensor")
_LIBRARY.impl("no_backward", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("tilewave::no_backward", lambda gradient, source: torch.empty_like(source), lib=_LIBRARY)


class _NoBackward(torch.autograd.Function):
    """The backward pass is traced with the forward one, so it must compile, and raise only if it is run."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        ctx.save_for_backward(source)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, torch.ops.tilewave.no_backward(gradient, *ctx.saved_tensors)
