"""Chooses the back end for a call, and remembers the choice for every later call of the same layout."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from tilewave import target as targets
from tilewave.errors import NO_BACKWARD, FallbackWarning, InvalidTypeError, InvalidValueError, UnsupportedError
from tilewave.formats.qtensor import QTensor, planes_of
from tilewave.runtime import templates, tuning
from tilewave.runtime.arguments import debugging
from tilewave.runtime.launch import Launch, Plan
from tilewave.runtime.templates import Run
from tilewave.runtime.tensor_spec import VECTOR_BYTES, Tensors, TensorSpec, describe
from tilewave.target import Target

if TYPE_CHECKING:
    from tilewave.runtime.replay import Replay

BACKENDS = ("hopper", "triton", "torch")  # fastest first

TensorSpecs = Mapping[str, TensorSpec]

_REMEMBERED_LAYOUTS = 4096


class Problem(Protocol):
    """A checked call, described without its tensors."""

    @property
    def results(self) -> Sequence[TensorSpec]: ...


P = TypeVar("P", bound=Problem)
V = TypeVar("V")


@dataclass(frozen=True)
class Report:
    """What a call would run, and why each faster back end declined."""

    op: str
    backend: str
    target: Target | None
    declined: Mapping[str, str]
    plan: Plan
    tuned: tuple[str, ...] = ()  # the tiles that came from a file that `tilewave tune` wrote

    @property
    def launches(self) -> list[Launch]:
        return [launch for launch in self.plan.launches if launch.runs]

    def __str__(self) -> str:
        place = f" for {self.target.name} ({self.target.product})" if self.target else ""
        lines = [f"{self.op}: {self.backend} back end{place}"]
        for launch in self.launches:
            programs = " x ".join(map(str, launch.grid))
            lines.append(f"  {launch.name}: {programs} programs" + (f"; {launch.detail}" if launch.detail else ""))
        lines += [f"  tuned: {slot}, from {tuning.path(self.target)}" for slot in self.tuned if self.target]
        lines += [f"  and in PyTorch: {name}" for name in {call.function.__name__ for call in self.plan.host_calls}]
        return "\n".join([*lines, *(f"  {name} declined: {reason}" for name, reason in self.declined.items())])


class Op(Generic[P]):
    """An operation: its checks and its back ends.

    `check` turns tensor specs and settings into a problem, or raises. `kernels` has a function for each kernel back end
    that imports its module, as Triton may be absent. The module has `plan(problem, target)` and, unless it serves every
    problem, `declines(problem, target)`. `eager` is the `torch` back end. `check_values` runs under
    TILEWAVE_DEBUG=1. With `any_length`, a plan becomes a template that serves other lengths; it may have no host calls.
    """

    def __init__(
        self,
        name: str,
        check: Callable[[TensorSpecs, Any], P],
        kernels: Mapping[str, Callable[[], ModuleType]],
        eager: Callable[[P, Tensors], None],
        check_values: Callable[[P, Tensors], None] | None = None,
        *,
        any_length: bool = False,
    ) -> None:
        self.name = name
        self.check = check
        self.kernels = kernels
        self.eager = eager
        self.check_values = check_values
        self.any_length = any_length
        self._runs: OrderedDict[Hashable, Run] = OrderedDict()  # by layout
        self._families: OrderedDict[Hashable, templates.Family] = OrderedDict()

    def __call__(self, tensors: Tensors, settings: Hashable, backend: str | None) -> Tensors:
        """Run the op, and return `tensors` with the results added under their names."""
        if (diverted := _diverted.get()) is not None:
            if isinstance(diverted, _StandIn):
                return self._stand_in(diverted, tensors, settings, backend)
            return self._rehearse(diverted, tensors, settings, backend)
        key = _layout(tensors, settings, backend)
        run = self._runs.get(key)
        if run is None:
            if key is None or _holds_a_tensor(settings):
                run = self._prepare(tensors, settings, backend)[0]
            else:
                run = _remember(self._runs, key, self._for_new_layout(tensors, settings, backend))
        if self.check_values and debugging():
            self.check_values(self._describe(tensors, settings)[0], tensors)
        run(tensors)
        return tensors

    def _for_new_layout(self, tensors: Tensors, settings: Hashable, backend: str | None) -> Run:
        if not self.any_length or _wanting_gradients(tensors):
            return self._prepare(tensors, settings, backend)[0]
        kind, numbers = templates.split(tensors, settings)
        family = self._families.get((kind, backend))
        if run := family and family.find(numbers):
            return run
        run, replayed = self._prepare(tensors, settings, backend)
        if replayed and family:
            replay = partial(self._replay, next(iter(tensors.values())).device, backend)
            try:
                family.learn(numbers, tensors, settings, replay)
            except TypeError as error:  # from C code that takes only a real integer
                _warn_once(f"{self.name} plans each new length afresh, which is slower: {error}")
        elif replayed:
            _remember(self._families, (kind, backend), templates.Family(numbers))
        return run

    def _replay(self, device: torch.device, backend: str | None, specs: TensorSpecs, settings: Hashable) -> "Replay":
        from tilewave.runtime.replay import Replay

        problem = self.check(specs, settings)
        report = self._choose(problem, device, backend)
        assert report.target
        return Replay(report.plan, _new_tensors(problem, report.plan, specs), report.target, device)

    def _rehearse(self, dry: "DryRun", tensors: Tensors, settings: Hashable, backend: str | None) -> Tensors:
        key = self, _layout(tensors, settings, backend)
        if key[1] is None or key not in dry.results:
            problem, device = self._describe(tensors, settings)
            plan = Plan([])
            if dry is not _checked or backend:  # only a forced back end can refuse a call that passed its checks
                dry.reports.append(self._choose(problem, device, backend, dry.target))
                plan = dry.reports[-1].plan
            dry.results[key] = _new_tensors(problem, plan, tensors)
        for result in dry.results[key]:
            tensors[result.name] = torch.empty(result.shape, dtype=result.dtype, device="meta")
        return tensors

    def _stand_in(self, stand_in: "_StandIn", tensors: Tensors, settings: Hashable, backend: str | None) -> Tensors:
        problem, device = self._describe(tensors, settings)
        report = self._choose(problem, device, backend, stand_in.target)
        run = partial(stand_in.run, report.plan) if report.target else partial(self.eager, problem)
        for result in _new_tensors(problem, report.plan, tensors):
            tensors[result.name] = torch.empty(result.shape, dtype=result.dtype, device=device)
            tensors[result.name].untyped_storage().fill_(255)  # so that what is left unwritten shows
        run(tensors)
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
        for name, import_kernels in self.kernels.items():
            if forced not in (None, name):
                continue
            target = kernel_target(name, device, absent, forced is not None)
            if isinstance(target, str):
                reason = target
            else:
                kernels = import_kernels()
                reason = kernels.declines(problem, target) if hasattr(kernels, "declines") else ""
                if not reason:
                    with tuning.watching() as asked:
                        plan = kernels.plan(problem, target)
                    tuned = tuple(slot for slot, choice in asked.items() if choice.is_tuned)
                    return Report(self.name, name, target, declined, plan, tuned)
            if forced:
                raise UnsupportedError(f"backend={name!r} cannot serve this {self.name} call: {reason}")
            declined[name] = reason
        return Report(self.name, "torch", None, declined, Plan([]))

    def _prepare(self, tensors: Tensors, settings: Hashable, backend: str | None) -> tuple[Run, bool]:
        """Check and plan a call. The flag says whether it replays compiled kernels."""
        problem, device = self._describe(tensors, settings)
        report = self._choose(problem, device, backend)
        new = _new_tensors(problem, report.plan, tensors)
        replayed = False
        if report.target is None:
            if device.type == "cuda" and backend is None:
                _warn_once(f"{self.name} runs on the slower torch back end: {report.declined['triton']}")
            run = _allocating(new, device, partial(self.eager, problem))
        else:
            from tilewave.runtime import replay
            from tilewave.runtime.compat import compiler

            if compiler.INTERPRETING:
                run = _allocating(new, device, partial(replay.interpret, report.plan))
            else:
                run, replayed = replay.prepare(report.plan, new, report.target, device), True
        if _wanting_gradients(tensors):
            run = _refusing_backward(run, [result.name for result in problem.results])
        return run, replayed


def _remember(known: OrderedDict[Hashable, V], key: Hashable, value: V) -> V:
    if len(known) >= _REMEMBERED_LAYOUTS:
        known.popitem(last=False)
    known[key] = value
    return value


def _new_tensors(problem: Problem, plan: Plan, tensors: Mapping[str, object]) -> list[TensorSpec]:
    return [spec for spec in (*problem.results, *plan.kept) if spec.name not in tensors]


def _layout(tensors: Tensors, settings: Hashable, backend: str | None) -> Hashable:
    """All that a plan depends on; None if something is no plain tensor, or is not hashable."""
    try:
        layouts = [
            (name, t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES, t.requires_grad)
            if type(t) is not QTensor
            else (name, t.format, t.shape, t.device, *map(_placement, planes_of(t).values()))
            for name, t in tensors.items()
        ]
        hash((settings, backend))
    except (AttributeError, TypeError, RuntimeError):
        return None
    return settings, backend, *layouts


def _holds_a_tensor(settings: Any) -> bool:
    """A flag may be given as one, and then changed in place."""
    return any(map(_holds_a_tensor, settings)) if isinstance(settings, tuple) else isinstance(settings, torch.Tensor)


def _placement(plane: torch.Tensor) -> Hashable:
    return plane.stride(), plane.data_ptr() % VECTOR_BYTES


def _wanting_gradients(tensors: Tensors) -> list[torch.Tensor]:
    return [tensor for tensor in tensors.values() if isinstance(tensor, torch.Tensor) and tensor.requires_grad]


def check_backend(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise InvalidValueError(f"backend is {name!r}; it must be None or one of {', '.join(BACKENDS)}")


def portable(backend: str | None) -> str | None:
    """The back end of an op that has no `hopper` one, where attention's is `backend`."""
    return "triton" if backend == "hopper" else backend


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


def _refusing_backward(run: Run, results: Sequence[str]) -> Run:
    def guarded(tensors: Tensors) -> None:
        inputs = _wanting_gradients(tensors)
        with torch.no_grad():
            run(tensors)
        if torch.is_grad_enabled():
            tensors.update({name: _NoBackward.apply(tensors[name], *inputs) for name in results})

    return guarded


class DryRun(NamedTuple):
    target: Target | None  # a GPU to plan for, wherever the tensors are
    reports: list[Report]  # one for each layout
    results: dict[Hashable, list[TensorSpec]]


class _StandIn(NamedTuple):
    target: Target
    run: Callable[[Plan, Tensors], None]


_diverted: ContextVar[DryRun | _StandIn | None] = ContextVar("diverted", default=None)


@contextmanager
def _diverting(to: DryRun | _StandIn) -> Iterator[None]:
    token = _diverted.set(to)
    try:
        yield
    finally:
        _diverted.reset(token)


def standing_in(target: Target, run: Callable[[Plan, Tensors], None]) -> AbstractContextManager[None]:
    """In this block an op is planned for an absent GPU, and `run` carries out the plan."""
    return _diverting(_StandIn(target, run))


@contextmanager
def dry_run(target: Target | None) -> Iterator[list[Report]]:
    """In this block an op runs nothing. It adds its report to the list, and gives results on the meta device."""
    outer = _diverted.get()
    dry = DryRun(target or (outer.target if outer else None), [], {})
    with _diverting(dry):
        yield dry.reports


_checked = DryRun(None, [], {})


def check_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise what the call would, and run nothing. A layout that has passed before is not planned again."""
    if len(_checked.results) >= _REMEMBERED_LAYOUTS:
        del _checked.results[next(iter(_checked.results))]
    with _diverting(_checked):
        function(*args, **kwargs)
    _checked.reports.clear()


def explain(function: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """Report which back end and tiles `function(*args, **kwargs)` would use, without running it.

    `target`, such as "gfx1151", asks about a GPU that is absent; the tensors may then be on any device, "meta" too.
    """
    if not getattr(function, "__module__", "").startswith("tilewave.ops."):
        raise InvalidTypeError(f"function is {function!r}; it must be a tilewave op, such as tw.attention")
    with dry_run(None if target is None else targets.named(target)) as reports:
        function(*args, **kwargs)
    if not reports:
        raise InvalidTypeError(f"function is {function!r}, which runs no kernel; pass an op, such as tw.attention")
    return reports[0]
