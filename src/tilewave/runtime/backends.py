"""The back ends. Each says whether it serves a checked call, plans it, and turns the plan into a function."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch

from tilewave import target as targets
from tilewave.errors import InvalidValueError
from tilewave.runtime import tuning
from tilewave.runtime.cpu.isa import Isa, host
from tilewave.runtime.cpu.recording import Program, current, recording_into
from tilewave.runtime.cpu.tasks import CpuPlan, link
from tilewave.runtime.launch import Launch, Plan
from tilewave.runtime.templates import Run
from tilewave.runtime.tensor_spec import Tensors, TensorSpec
from tilewave.target import Target

BACKENDS = ("hopper", "triton", "cpu", "torch")  # fastest first


class Place(NamedTuple):
    device: torch.device
    absent: Target | None = None  # a GPU to plan for, wherever the tensors are
    is_forced: bool = False  # whether the caller named the back end


@dataclass(frozen=True)
class Report:
    """What a call would run, and why each faster back end declined."""

    op: str
    backend: str
    target: Target | None = None
    declined: Mapping[str, str] = field(default_factory=dict)
    plan: Plan = field(default_factory=lambda: Plan([]))
    tuned: tuple[str, ...] = ()  # the tiles that came from a file that `tilewave tune` wrote
    isa: Isa | None = None  # with `cpu_plan`, for the `cpu` back end
    cpu_plan: CpuPlan = field(default_factory=lambda: CpuPlan([]))

    @property
    def launches(self) -> list[Launch]:
        return [launch for launch in self.plan.launches if launch.runs]

    def __str__(self) -> str:
        place = f" for {self.target.name} ({self.target.product})" if self.target else ""
        lines = [f"{self.op}: {self.backend} back end{place}" + (f" for {self.isa.name}" if self.isa else "")]
        for task in self.cpu_plan.tasks:
            lines.append(f"  {task.name}: {task.items} items" + (f"; {task.detail}" if task.detail else ""))
        for launch in self.launches:
            programs = " x ".join(map(str, launch.grid))
            lines.append(f"  {launch.name}: {programs} programs" + (f"; {launch.detail}" if launch.detail else ""))
        lines += [f"  tuned: {slot}, from {tuning.path(self.target)}" for slot in self.tuned if self.target]
        lines += [f"  and in PyTorch: {name}" for name in {call.function.__name__ for call in self.plan.host_calls}]
        return "\n".join([*lines, *(f"  {name} declined: {reason}" for name, reason in self.declined.items())])


class Backend(Protocol):
    name: str

    def plan(self, op: str, problem: Any, place: Place) -> Report | str:
        """What it would run, or the reason why it declines."""

    def prepare(self, problem: Any, report: Report, new: Sequence[TensorSpec], device: torch.device) -> Run:
        """A function that adds the `new` tensors to a call's, and computes."""


class Triton:
    """Portable GPU kernels. Their module is imported on first use, as Triton may be absent.

    It has `plan(problem, target)` and, unless it serves every problem, `declines(problem, target)`.
    """

    name = "triton"

    def __init__(self, module: str) -> None:
        self._module = module

    def plan(self, op: str, problem: Any, place: Place) -> Report | str:
        target = kernel_target(self.name, *place)
        if isinstance(target, str):
            return target
        kernels = import_module(self._module)
        if reason := _declines(kernels, problem, target):
            return reason
        with tuning.watching() as asked:
            plan = kernels.plan(problem, target)
        tuned = tuple(slot for slot, choice in asked.items() if choice.is_tuned)
        return Report(op, self.name, target, plan=plan, tuned=tuned)

    def prepare(self, problem: Any, report: Report, new: Sequence[TensorSpec], device: torch.device) -> Run:
        from tilewave.runtime import replay
        from tilewave.runtime.compat import compiler

        assert report.target
        if compiler.INTERPRETING:
            return _allocating(new, device, partial(replay.interpret, report.plan))
        return replay.prepare(report.plan, list(new), report.target, device)


class Gluon(Triton):
    name = "hopper"


class Llvm:
    """CPU kernels that llvmlite compiles. Their module has `plan(problem)`, and may have `declines(problem)`."""

    name = "cpu"

    def __init__(self, module: str) -> None:
        self._module = module

    def plan(self, op: str, problem: Any, place: Place) -> Report | str:
        if place.absent or place.device.type != "cpu":
            return f"the tensors are on {place.absent.name if place.absent else place.device.type}, not on a CPU"
        if isinstance(isa := host(), str):
            return isa
        kernels = import_module(self._module)
        return _declines(kernels, problem) or Report(op, self.name, isa=isa, cpu_plan=kernels.plan(problem))

    def prepare(self, problem: Any, report: Report, new: Sequence[TensorSpec], device: torch.device) -> Run:
        assert report.isa
        isa, table = report.isa, link(report.cpu_plan.tasks, report.isa)

        def run(tensors: Tensors) -> None:
            program, recording = Program(table.filled(tensors), table.is_parallel, isa), current()
            if recording:
                recording.add(program)
            else:
                program()

        return _allocating([*new, *report.cpu_plan.scratch], device, run)


class Torch:
    """Plain PyTorch, which serves every call on every device."""

    name = "torch"

    def __init__(self, run: Callable[[Any, Tensors], None]) -> None:
        self._run = run

    def plan(self, op: str, problem: Any, place: Place) -> Report:
        return Report(op, self.name)

    def prepare(self, problem: Any, report: Report, new: Sequence[TensorSpec], device: torch.device) -> Run:
        fill = partial(self._run, problem)
        return _allocating(new, device, partial(_recordable, fill) if device.type == "cpu" else fill)


def check_backend(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise InvalidValueError(f"backend is {name!r}; it must be None or one of {', '.join(BACKENDS)}")


def _declines(kernels: ModuleType, *arguments: Any) -> str:
    return kernels.declines(*arguments) if hasattr(kernels, "declines") else ""


def _recordable(fill: Run, tensors: Tensors) -> None:
    """It may read values on the host, so a recording calls it again as a whole."""
    if (recording := current()) is None:
        return fill(tensors)
    given = dict(tensors)

    def again() -> None:
        fill(filled := dict(given))
        for name, tensor in given.items():
            if filled[name] is not tensor:
                tensor.copy_(filled[name])

    recording.catch_up()
    with recording_into(None):
        again()
    recording.parts.append(again)


def _allocating(new: Sequence[TensorSpec], device: torch.device, fill: Run) -> Run:
    def run(tensors: Tensors) -> None:
        for result in new:
            tensors[result.name] = torch.empty(result.shape, dtype=result.dtype, device=device)
        fill(tensors)

    return run


def kernel_target(backend: str, device: torch.device, absent: Target | None, forced: bool) -> Target | str:
    """The GPU to plan a kernel back end for, or the reason why it cannot run here."""
    on_gpu = device.type == "cuda" or absent is not None
    elsewhere = f"the tensors are on {device.type}, not on a CUDA or ROCm GPU"
    if not on_gpu and not forced:
        return elsewhere
    if sys.platform != "linux":
        return "the kernels need Linux"
    try:
        from tilewave.runtime.compat import compiler
    except Exception as error:  # a Triton that does not match PyTorch fails in many ways
        return f"Triton 3.6 or later cannot be imported ({error})"
    if not on_gpu:
        if device.type != "cpu" or not compiler.INTERPRETING:
            return f"{elsewhere} (the triton back end takes CPU tensors under TRITON_INTERPRET=1)"
        absent = targets.TARGETS["sm_80"]  # the interpreter runs portable code, planned as for this chip
    if backend == "hopper" and compiler.INTERPRETING:
        return "Gluon does not run under TRITON_INTERPRET=1"
    target = absent or targets.installed(device.index)
    return target or f"{targets.architecture(device.index)} has no tensor cores that Triton can use"
