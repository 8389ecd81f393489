"""Chooses the back end for a call, and remembers the choice for every later call of the same layout."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from tilewave import target as targets
from tilewave.errors import NO_BACKWARD, FallbackWarning, InvalidTypeError, InvalidValueError, UnsupportedError
from tilewave.formats.qtensor import QTensor, laid_out, planes_of
from tilewave.runtime import templates
from tilewave.runtime.arguments import debugging
from tilewave.runtime.backends import Backend, Place, Report, check_backend
from tilewave.runtime.context import setting
from tilewave.runtime.launch import Plan
from tilewave.runtime.preference import preferred
from tilewave.runtime.templates import Run
from tilewave.runtime.tensor_spec import VECTOR_BYTES, Tensors, TensorSpec, describe
from tilewave.target import Target

if TYPE_CHECKING:
    from tilewave.runtime.replay import Replay

TensorSpecs = Mapping[str, TensorSpec]

_REMEMBERED_LAYOUTS = 4096


class Problem(Protocol):
    """A checked call, described without its tensors."""

    @property
    def results(self) -> Sequence[TensorSpec]: ...


P = TypeVar("P", bound=Problem)
V = TypeVar("V")


class Op(Generic[P]):
    """An operation: its checks, and its back ends with the fastest first.

    `check` turns tensor specs and settings into a problem, or raises. `check_values` runs under TILEWAVE_DEBUG=1. With
    `any_length`, a GPU's plan becomes a template that serves other lengths; it may have no host calls.
    """

    def __init__(
        self,
        name: str,
        check: Callable[[TensorSpecs, Any], P],
        backends: Sequence[Backend],
        check_values: Callable[[P, Tensors], None] | None = None,
        *,
        any_length: bool = False,
    ) -> None:
        self.name = name
        self.check = check
        self.backends = {backend.name: backend for backend in backends}
        self.check_values = check_values
        self.any_length = any_length
        self._runs: OrderedDict[Hashable, Run] = OrderedDict()  # by layout
        self._families: OrderedDict[Hashable, templates.Family] = OrderedDict()

    def __call__(self, tensors: Tensors, settings: Hashable, backend: str | None) -> Tensors:
        """Run the op, and return `tensors` with the results added under their names."""
        if backend is None and (backend := preferred().backend) == "hopper" and self.name != "attention":
            backend = None
        diverted = _diverted.get()
        if backend == "triton" or (diverted and diverted.target):  # which may be given weights on a CPU
            tensors |= {name: laid_out(tensor, is_raw=False) for name, tensor in tensors.items()}
        if diverted is not None:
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
        run: Run = partial(stand_in.run, report.plan)
        if not report.target:
            run = self.backends[report.backend].prepare(problem, report, [], device)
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
        if forced and forced not in self.backends:
            raise UnsupportedError(
                f"backend={forced!r} has no {self.name}; use {' or '.join(map(repr, self.backends))}"
            )
        declined: dict[str, str] = {}
        for name in [forced] if forced else self.backends:
            outcome = self.backends[name].plan(self.name, problem, Place(device, absent, forced is not None))
            if isinstance(outcome, Report):
                return replace(outcome, declined=declined)
            declined[name] = outcome
        raise UnsupportedError(f"backend={name!r} cannot serve this {self.name} call: {declined[name]}")

    def _prepare(self, tensors: Tensors, settings: Hashable, backend: str | None) -> tuple[Run, bool]:
        """Check and plan a call. The flag says whether it replays compiled GPU kernels."""
        problem, device = self._describe(tensors, settings)
        report = self._choose(problem, device, backend)
        if report.backend == "torch" and device.type == "cuda" and backend is None:
            _warn_once(f"{self.name} runs on the slower torch back end: {report.declined['triton']}")
        run = self.backends[report.backend].prepare(
            problem, report, _new_tensors(problem, report.plan, tensors), device
        )
        replayed = False
        if report.target:
            from tilewave.runtime.compat import compiler

            replayed = not compiler.INTERPRETING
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


def standing_in(target: Target, run: Callable[[Plan, Tensors], None]) -> AbstractContextManager[None]:
    """In this block an op is planned for an absent GPU, and `run` carries out the plan."""
    return setting(_diverted, _StandIn(target, run))


@contextmanager
def dry_run(target: Target | None) -> Iterator[list[Report]]:
    """In this block an op runs nothing. It adds its report to the list, and gives results on the meta device."""
    outer = _diverted.get()
    dry = DryRun(target or (outer.target if outer else None), [], {})
    with setting(_diverted, dry):
        yield dry.reports


_checked = DryRun(None, [], {})


def check_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise what the call would, and run nothing. A layout that has passed before is not planned again."""
    if len(_checked.results) >= _REMEMBERED_LAYOUTS:
        del _checked.results[next(iter(_checked.results))]
    with setting(_diverted, _checked):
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
