"""Turns a plan into a function that launches it on any tensors of the same layout, in a few microseconds."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tilewave.runtime import compiler
from tilewave.runtime.buffer import Buffer
from tilewave.runtime.launch import Plan, ceil_div, map_arguments
from tilewave.target import Target

Tensors = Mapping[str, torch.Tensor]

_SCRATCH_ALIGNMENT = 256


def prepare(plan: Plan, target: Target, device: torch.device) -> Callable[[Tensors], None]:
    if compiler.INTERPRETING:
        return lambda tensors: _interpret(plan, device, tensors)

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
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device) if scratch_bytes else None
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
            name = argument.name
            return f"scratch + {scratch_offsets[name]}" if name in scratch_offsets else f"tensors[{name!r}].data_ptr()"
        constants.append(argument)
        return f"constants[{len(constants) - 1}]"

    return eval(f"lambda tensors, scratch: {source(arguments)}", {"constants": constants})


def _interpret(plan: Plan, device: torch.device, tensors: Tensors) -> None:
    # Scratch is filled with NaN or -1, so that a read of something unwritten shows.
    scratch = {b.name: torch.full((b.ptr_range(),), 255, dtype=torch.uint8, device=device) for b in plan.scratch}
    everything = {**tensors, **scratch}

    def tensor_for(argument: Any) -> Any:
        if not isinstance(argument, Buffer):
            return argument
        tensor = everything[argument.name].detach()
        return tensor.view(argument.dtype) if tensor.numel() else tensor.new_empty(0, dtype=argument.dtype)

    with np.errstate(all="ignore"):  # masked lanes compute with infinities, as they do on a GPU
        for launch in plan.launches:
            if launch.runs:
                launch.kernel[launch.grid](*map_arguments(tensor_for, launch.arguments))
