"""Turns a plan into a function that launches it on any tensors of the same layout, in a few microseconds."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import torch

from tilewave.formats.qtensor import planes_of
from tilewave.runtime.compat import compiler, pytorch
from tilewave.runtime.compat.descriptors import rebased
from tilewave.runtime.launch import Launch, Plan, ceil_div, map_arguments
from tilewave.runtime.tensor_spec import ConstantSpec, Tensors, TensorSpec
from tilewave.runtime.tracing import Size
from tilewave.target import Target

_SCRATCH_ALIGNMENT = 256


class Replay:
    """A plan with its binaries loaded. What may change with a call's lengths is set apart, as `sizes`."""

    def __init__(self, plan: Plan, new: Sequence[TensorSpec], target: Target, device: torch.device) -> None:
        self._plan, self._new, self._index = plan, new, device.index
        with torch.cuda.device(device.index):
            binaries = compiler.load(plan.launches, target, device.index)
        self._offsets, scratch_bytes = {}, 0
        for buffer in plan.scratch:
            self._offsets[buffer.name] = scratch_bytes
            scratch_bytes += ceil_div(buffer.ptr_range(), _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._running = [index for index, launch in enumerate(plan.launches) if launch.runs]
        launches = [plan.launches[index] for index in self._running]
        self._starters = [compiler.starter(binaries[index]) for index in self._running]
        arguments = tuple(launch.arguments for launch in launches)
        self._addresses, self._fill, traced = _filler(arguments, self._offsets, device)
        grids = tuple((*launch.grid, 1, 1)[:3] for launch in launches)
        self.sizes = tuple((buffer.shape, buffer.strides) for buffer in new), scratch_bytes, grids, traced

    def with_sizes(self, sizes: tuple[Any, ...]) -> Callable[[Tensors], None]:
        """A function that adds the new results to its tensors and launches the plan."""
        layouts, scratch_bytes, grids, traced = sizes
        index, new, addresses = self._index, self._new, self._addresses

        def run(tensors: Tensors) -> None:
            if pytorch.current_device() != index:
                with torch.cuda.device(index):
                    return run(tensors)
            for result, (shape, strides) in zip(new, layouts, strict=True):
                tensors[result.name] = pytorch.empty_on_current_device(shape, strides, result.dtype)
            scratch = pytorch.empty_on_current_device((scratch_bytes,), (1,), torch.uint8) if scratch_bytes else None
            stream = pytorch.current_stream(index)
            starts = _starts(
                self, addresses(tensors), 0 if scratch is None else scratch.data_ptr(), traced, grids, stream
            )
            if self._plan.host_calls:
                return self._start_between_host_calls(tensors, scratch, starts)
            for start in starts:
                start()

        return run

    def bind(
        self, addresses: Sequence[int], scratch: int, traced: Sequence[int], grids: Sequence[compiler.Grid], stream: int
    ) -> list[compiler.Start]:
        each = zip(self._starters, grids, self._fill(addresses, scratch, traced), strict=True)
        return [starter(grid, stream, arguments) for starter, grid, arguments in each]

    def _start_between_host_calls(self, tensors: Tensors, scratch: Any, starts: Sequence[compiler.Start]) -> None:
        everything = tensors | {
            spec.name: scratch[self._offsets[spec.name] :][: spec.ptr_range()].view(spec.dtype).view(spec.shape)
            for spec in self._plan.scratch
        }
        _in_order(self._plan, everything, lambda index: starts[self._running.index(index)]())


# A loop of calls meets the same addresses again, since PyTorch reuses freed blocks.
_starts = lru_cache(maxsize=1024)(Replay.bind)


def prepare(plan: Plan, new: Sequence[TensorSpec], target: Target, device: torch.device) -> Callable[[Tensors], None]:
    replay = Replay(plan, new, target, device)
    return replay.with_sizes(replay.sizes)


def _in_order(plan: Plan, tensors: Tensors, start: Callable[[int], object]) -> None:
    """Start each launch that runs, by its index, with the host calls between them."""
    for index in range(len(plan.launches) + 1):
        for call in plan.host_calls:
            if call.after == index:
                call.function(
                    *(
                        tensors[argument.name] if isinstance(argument, TensorSpec) else argument
                        for argument in call.arguments
                    )
                )
        if index < len(plan.launches) and plan.launches[index].runs:
            start(index)


def _filler(
    arguments: tuple[Any, ...], scratch_offsets: Mapping[str, int], device: torch.device
) -> tuple[Callable[[Tensors], tuple[int, ...]], Callable[..., Any], tuple[Size, ...]]:
    """A function that gives the tensors' addresses, one that puts them into `arguments`, and the traced sizes there.

    The second takes those addresses, the scratch's, and a value for each of the sizes. Each is one generated
    expression, because walking the nested tuples costs more than the launches do.
    """
    addresses: dict[str, int] = {}  # the place of each, by the expression that reads it
    constants: list[Any] = []
    traced: list[Size] = []

    def source(argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"({''.join(source(member) + ',' for member in argument)})"
        if type(argument) is Size:
            traced.append(argument)
            return f"traced[{len(traced) - 1}]"
        if isinstance(argument, ConstantSpec):
            argument = argument.on_device(device).data_ptr()
        if isinstance(argument, TensorSpec):
            name, _, plane = argument.name.partition(".")
            if name in scratch_offsets:
                return f"scratch + {source(scratch_offsets[name])}"
            tensor = f"planes(tensors[{name!r}])[{plane!r}]" if plane else f"tensors[{name!r}]"
            return f"addresses[{addresses.setdefault(f'{tensor}.data_ptr(),', len(addresses))}]"
        constants.append(argument)
        constant = f"constants[{len(constants) - 1}]"
        if isinstance(getattr(argument, "base", None), TensorSpec):
            return f"rebased({constant}, *{source((argument.base, tuple(argument.shape), tuple(argument.strides)))})"
        return constant

    names = {"constants": constants, "rebased": rebased, "planes": planes_of}
    fill = eval(_code(f"lambda addresses, scratch, traced: {source(arguments)}"), names)
    return eval(_code(f"lambda tensors: ({''.join(addresses)})"), names), fill, tuple(traced)


@lru_cache(maxsize=256)
def _code(expression: str) -> CodeType:
    """The plans of a model's layers and steps share a few expressions."""
    return compile(expression, "<arguments>", "eval")


def interpret(plan: Plan, tensors: Tensors) -> None:
    from tilewave.runtime.compat import interpreter

    with interpreter.mended(), np.errstate(all="ignore"):  # masked lanes compute with infinities, as they do on a GPU
        run_on_host(lambda launch, arguments: interpreter.launch(launch.kernel, launch.grid, arguments), plan, tensors)


def run_on_host(start: Callable[[Launch, tuple[Any, ...]], object], plan: Plan, tensors: Tensors) -> None:
    """`start` gets each launch, and its arguments with tensors in place of their specs."""
    device = next(iter(tensors.values())).device
    # Scratch is filled with NaN or -1, so that a read of something unwritten shows.
    scratch = {b.name: torch.full((b.ptr_range(),), 255, dtype=torch.uint8, device=device) for b in plan.scratch}
    everything = tensors | {spec.name: scratch[spec.name].view(spec.dtype).view(spec.shape) for spec in plan.scratch}

    def tensor_for(argument: Any) -> Any:
        if isinstance(argument, ConstantSpec):
            return argument.on_device(device)
        if not isinstance(argument, TensorSpec):
            return argument
        name, _, plane = argument.name.partition(".")
        tensor = planes_of(everything[name])[plane].detach()
        return tensor.view(argument.dtype) if tensor.numel() else tensor.new_empty(0, dtype=argument.dtype)

    launches = plan.launches
    _in_order(plan, everything, lambda n: start(launches[n], map_arguments(tensor_for, launches[n].arguments)))
