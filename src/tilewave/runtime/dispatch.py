"""Chooses the back end for a call, and remembers the choice for every later call of the same layout."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from tilewave import target as targets
from tilewave.errors import NO_BACKWARD, FallbackWarning, InvalidTypeError, InvalidValueError, UnsupportedError
from tilewave.formats.qtensor import QTensor, planes_of
from tilewave.runtime.arguments import debugging
from tilewave.runtime.buffer import VECTOR_BYTES, Buffer, describe
from tilewave.runtime.launch import Launch, Plan
from tilewave.target import Target

BACKENDS = ("hopper", "triton", "torch")  # fastest first

Tensors = dict[str, Any]  # tensors and QTensors
Buffers = Mapping[str, Buffer]

_REMEMBERED_LAYOUTS = 1024


class Problem(Protocol):
    """A checked call, described without its tensors."""

    @property
    def results(self) -> Sequence[Buffer]: ...


P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Report:
    """What a call would run, and why each faster back end declined."""

    op: str
    backend: str
    target: Target | None
    declined: Mapping[str, str]
    plan: Plan

    @property
    def launches(self) -> list[Launch]:
        return [launch for launch in self.plan.launches if launch.runs]

    def __str__(self) -> str:
        place = f" for {self.target.name} ({self.target.product})" if self.target else ""
        lines = [f"{self.op}: {self.backend} back end{place}"]
        for launch in self.launches:
            programs = " x ".join(map(str, launch.grid))
            lines.append(f"  {launch.name}: {programs} programs" + (f"; {launch.detail}" if launch.detail else ""))
        return "\n".join([*lines, *(f"  {name} declined: {reason}" for name, reason in self.declined.items())])


class _Prepared(NamedTuple):
    problem: Any
    run: Callable[[Tensors], None]


class Op(Generic[P]):
    """An operation: its checks and its back ends.

    `check` turns buffers and settings into a problem, or raises. `kernels` names the module of each kernel back end,
    which has `plan(problem, target)` and, unless it serves every problem, `declines(problem, target)`. `eager` is the
    `torch` back end, and `check_values` runs under TILEWAVE_DEBUG=1.
    """

    def __init__(
        self,
        name: str,
        check: Callable[[Buffers, Any], P],
        kernels: Mapping[str, str],
        eager: Callable[[P, Tensors], None],
        check_values: Callable[[P, Tensors], None] | None = None,
    ) -> None:
        self.name, self.check, self.kernels, self.eager, self.check_values = name, check, kernels, eager, check_values
        self._prepared: dict[Hashable, _Prepared] = {}

    def __call__(self, tensors: Tensors, settings: Hashable, backend: str | None) -> Tensors:
        """Run the op, and return `tensors` with the results added under their names."""
        if (question := _question.get()) is not None:
            problem, device = self._describe(tensors, settings)
            raise _Answer(self._choose(problem, device, backend, question.target))
        try:
            layouts = [
                (name, t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES, t.requires_grad)
                if type(t) is not QTensor
                else (name, t.format, t.shape, t.device, *map(_placement, planes_of(t).values()))
                for name, t in tensors.items()
            ]
            key: Hashable = (settings, backend, *layouts)
            prepared = self._prepared.get(key)
        except (AttributeError, TypeError, RuntimeError):  # something is no plain tensor, or is not hashable
            key = prepared = None
        if prepared is None:
            prepared = self._prepare(tensors, settings, backend)
            if len(self._prepared) >= _REMEMBERED_LAYOUTS:
                self._prepared.clear()
            if key is not None:
                self._prepared[key] = prepared
        if self.check_values and debugging():
            self.check_values(prepared.problem, tensors)
        prepared.run(tensors)
        return tensors

    def _describe(self, tensors: Tensors, settings: Hashable) -> tuple[P, torch.device]:
        first = next(iter(tensors))
        for name, tensor in tensors.items():
            dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
            if not dense and not isinstance(tensor, QTensor):
                raise InvalidTypeError(f"{name} is {type(tensor).__name__}; it must be a dense torch.Tensor")
            if tensor.device != tensors[first].device:
                raise InvalidValueError(
                    f"{name} is on {tensor.device}; it must be on {tensors[first].device}, as {first} is"
                )
        return self.check({name: describe(name, t) for name, t in tensors.items()}, settings), tensors[first].device

    def _choose(self, problem: P, device: torch.device, forced: str | None, absent: Target | None = None) -> Report:
        check_backend(forced)
        if forced not in (None, "torch", *self.kernels):
            raise UnsupportedError(f"backend={forced!r} has no {self.name}; use 'triton' or 'torch'")
        declined: dict[str, str] = {}
        for name, module in self.kernels.items():
            if forced not in (None, name):
                continue
            target = kernel_target(name, device, absent, forced is not None)
            if isinstance(target, str):
                reason = target
            else:
                kernels = import_module(module)
                reason = kernels.declines(problem, target) if hasattr(kernels, "declines") else ""
                if not reason:
                    return Report(self.name, name, target, declined, kernels.plan(problem, target))
            if forced:
                raise UnsupportedError(f"backend={name!r} cannot serve this {self.name} call: {reason}")
            declined[name] = reason
        return Report(self.name, "torch", None, declined, Plan([]))

    def _prepare(self, tensors: Tensors, settings: Hashable, backend: str | None) -> _Prepared:
        problem, device = self._describe(tensors, settings)
        report = self._choose(problem, device, backend)
        new = [result for result in problem.results if result.name not in tensors]
        if report.target is None:
            if device.type == "cuda" and backend is None:
                _warn_once(f"{self.name} runs on the slower torch back end: {report.declined['triton']}")
            run = _allocating(new, device, partial(self.eager, problem))
        else:
            from tilewave.runtime import compiler, replay

            if compiler.INTERPRETING:
                run = _allocating(new, device, partial(replay.interpret, report.plan, device))
            else:
                run = replay.prepare(report.plan, new, report.target, device)
        if _wanting_gradients(tensors):
            run = _refusing_backward(run, [result.name for result in problem.results])
        return _Prepared(problem, run)


def _placement(plane: torch.Tensor) -> Hashable:
    return plane.stride(), plane.data_ptr() % VECTOR_BYTES


def _wanting_gradients(tensors: Tensors) -> list[torch.Tensor]:
    return [tensor for tensor in tensors.values() if isinstance(tensor, torch.Tensor) and tensor.requires_grad]


def check_backend(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise InvalidValueError(f"backend is {name!r}; it must be None or one of {', '.join(BACKENDS)}")


def _allocating(
    new: Sequence[Buffer], device: torch.device, fill: Callable[[Tensors], None]
) -> Callable[[Tensors], None]:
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
    try:
        from tilewave.runtime import compiler
    except Exception as error:  # a Triton that does not match PyTorch fails in many ways
        return f"Triton 3.6 or later cannot be imported ({error})"
    if not on_gpu:
        if device.type != "cpu" or not compiler.INTERPRETING:
            return f"{elsewhere} (the triton back end takes CPU tensors under TRITON_INTERPRET=1)"
        absent = targets.TARGETS["sm_80"]  # the interpreter runs portable code, planned as for this chip
    if backend == "hopper" and compiler.INTERPRETING:
        return "Gluon does not run under TRITON_INTERPRET=1"
    target = absent or targets.installed(device.index)
    return target or f"{targets.architecture(device.index)} has no matrix unit that Triton can use"


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=5)


class _NoBackward(torch.autograd.Function):
    """Ties a result to the inputs that want a gradient, so that asking for one fails instead of giving zero."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise UnsupportedError(NO_BACKWARD)


def _refusing_backward(run: Callable[[Tensors], None], results: Sequence[str]) -> Callable[[Tensors], None]:
    def guarded(tensors: Tensors) -> None:
        inputs = _wanting_gradients(tensors)
        with torch.no_grad():
            run(tensors)
        if torch.is_grad_enabled():
            tensors.update({name: _NoBackward.apply(tensors[name], *inputs) for name in results})

    return guarded


class _Question(NamedTuple):
    target: Target | None


class _Answer(BaseException):
    """Carries a report from the op, where the call stops, back to `explain`."""


_question: ContextVar[_Question | None] = ContextVar("question", default=None)


def explain(function: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """Report which back end and tiles `function(*args, **kwargs)` would use, without running it.

    `target`, such as "gfx1151", asks about a GPU that is absent; the tensors may then be on any device, "meta" too.
    """
    if not getattr(function, "__module__", "").startswith("tilewave.ops."):
        raise InvalidTypeError(f"function is {function!r}; it must be a tilewave op, such as tw.attention")
    token = _question.set(_Question(None if target is None else targets.named(target)))
    try:
        function(*args, **kwargs)
    except _Answer as answer:
        return answer.args[0]
    finally:
        _question.reset(token)
    raise InvalidTypeError(f"function is {function!r}, which runs no kernel; pass an op, such as tw.attention")
