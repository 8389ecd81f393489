"""Turns a plan into a function that launches it on any tensors of the same layout, in a few microseconds."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import torch

from tilewave.formats.qtensor import planes_of
from tilewave.runtime import compiler
from tilewave.runtime.buffer import Buffer
from tilewave.runtime.dispatch import Tensors
from tilewave.runtime.launch import Plan, ceil_div, map_arguments
from tilewave.target import Target

_SCRATCH_ALIGNMENT = 256


# What torch.compile's own code allocates with. torch.empty takes three times as long.
_empty_on_current_device = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def prepare(plan: Plan, new: Sequence[Buffer], target: Target, device: torch.device) -> Callable[[Tensors], None]:
    """A function that adds the `new` results to its tensors and launches the plan."""
    results = [(buffer.name, buffer.shape, buffer.strides, buffer.dtype) for buffer in new]
    index = device.index
    with torch.cuda.device(index):
        binaries = compiler.load(plan.launches, target, index)
    offsets, scratch_bytes = {}, 0
    for buffer in plan.scratch:
        offsets[buffer.name] = scratch_bytes
        scratch_bytes += ceil_div(buffer.ptr_range(), _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
    running = [(launch, binary) for launch, binary in zip(plan.launches, binaries, strict=True) if launch.runs]
    starters = [compiler.starter(binary, launch.grid) for launch, binary in running]
    fill = _filler(tuple(launch.arguments for launch, _ in running), offsets)

    def replay(tensors: Tensors) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return replay(tensors)
        for name, shape, strides, dtype in results:
            tensors[name] = _empty_on_current_device(shape, strides, dtype)
        scratch = _empty_on_current_device((scratch_bytes,), (1,), torch.uint8) if scratch_bytes else None
        stream = torch._C._cuda_getCurrentRawStream(index)
        for start, arguments in zip(starters, fill(tensors, 0 if scratch is None else scratch.data_ptr()), strict=True):
            start(stream, arguments)

    return replay


def _filler(arguments: tuple[Any, ...], scratch_offsets: Mapping[str, int]) -> Callable[[Tensors, int], Any]:
    """A function of (tensors, scratch address) that gives `arguments` with an address in place of each Buffer.

    It is one generated expression, because walking the nested tuples at each call costs more than the launches do.
    """
    constants: list[Any] = []

    def source(argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"({''.join(source(member) + ',' for member in argument)})"
        if isinstance(argument, Buffer):
            name, _, plane = argument.name.partition(".")
            if name in scratch_offsets:
                return f"scratch + {scratch_offsets[name]}"
            return f"planes(tensors[{name!r}])[{plane!r}].data_ptr()" if plane else f"tensors[{name!r}].data_ptr()"
        constants.append(argument)
        if isinstance(base := getattr(argument, "base", None), Buffer):
            return f"rebased(constants[{len(constants) - 1}], tensors[{base.name!r}])"
        return f"constants[{len(constants) - 1}]"

    names = {"constants": constants, "rebased": _rebased, "planes": planes_of}
    return eval(_code(f"lambda tensors, scratch: {source(arguments)}"), names)


@lru_cache(maxsize=256)
def _code(expression: str) -> CodeType:
    """A growing dense cache has a new layout at every step, and the same expression."""
    return compile(expression, "<arguments>", "eval")


def _rebased(descriptor: Any, tensor: torch.Tensor) -> Any:
    """A copy of a TMA descriptor for another tensor of the same layout, without repeating its checks."""
    copy = object.__new__(type(descriptor))
    copy.__dict__ = {**descriptor.__dict__, "base": tensor}
    return copy


def interpret(plan: Plan, device: torch.device, tensors: Tensors) -> None:
    # Scratch is filled with NaN or -1, so that a read of something unwritten shows.
    scratch = {b.name: torch.full((b.ptr_range(),), 255, dtype=torch.uint8, device=device) for b in plan.scratch}
    everything = {**tensors, **scratch}

    def tensor_for(argument: Any) -> Any:
        if not isinstance(argument, Buffer):
            return argument
        name, _, plane = argument.name.partition(".")
        tensor = planes_of(everything[name])[plane].detach()
        return tensor.view(argument.dtype) if tensor.numel() else tensor.new_empty(0, dtype=argument.dtype)

    with np.errstate(all="ignore"):  # masked lanes compute with infinities, as they do on a GPU
        for launch in plan.launches:
            if launch.runs:
                launch.kernel[launch.grid](*map_arguments(tensor_for, launch.arguments))
