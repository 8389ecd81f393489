"""Runs conformance cases on a device, against the float64 reference."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Literal

import torch

from tilewave.errors import TilewaveError
from tilewave.ops.experts import cases as experts
from tilewave.ops.linear import cases as linear
from tilewave.runtime.backends import kernel_target
from tilewave.runtime.dispatch import explain
from tilewave.target import Target, architecture
from tilewave.tools.ggml_cases import Listed

_OPS = (
    "attention",
    "sparse",
    "top_keys",
    "rope",
    "cache",
    "merge",
    "linear",
    "experts",
    "route",
    "recurrent",
    "convolve",
    "norm",
    "streams",
    "sinkhorn",
    "embed",
    "sample",
    "prepare",
    "advance",
    "assign",
    "fetch",
)


@dataclass(frozen=True)
class Verdict:
    name: str
    op: str
    status: Literal["OK", "FAIL", "not supported"]
    backend: str | None = None
    nmse: float | None = None  # None if it is not finite
    limit: float | None = None
    reason: str | None = None


def built_in(device: torch.device | None = None, backend: str | None = None) -> list[Listed]:
    """With the cases that are for the `cpu` or the `hopper` back end alone, if the device would use it."""
    modules = [import_module(f"tilewave.ops.{op}.cases") for op in _OPS]
    cases = [case for module in modules for case in module.conformance()]
    if device and device.type == "cpu" and backend in (None, "cpu"):
        cases += [*linear.on_a_cpu(), *experts.on_a_cpu()]
    if device and device.type == "cuda" and backend in (None, "hopper") and architecture(device.index) == "sm_90":
        cases += [*linear.on_hopper(), *experts.on_hopper()]
    return [Listed(f"{case.op}({case.name})", case.op, case) for case in cases]


def compile_ahead(
    cases: Sequence[Listed], device: torch.device, backend: str | None, absent: Target | None = None
) -> tuple[int, Iterator[object]]:
    """The number of binaries that the cases need, and an iterator that compiles them on every core."""
    if backend in ("cpu", "torch") or isinstance(target := kernel_target("triton", device, absent, forced=False), str):
        return 0, iter(())
    from tilewave.tools.audit import kernels

    builds = []
    for name, _, case in cases:
        with suppress(TilewaveError):  # `judge` reports it
            builds += [] if isinstance(case, str) else kernels.builds([(name, case)], [target], [backend])
    distinct = list({build.identity: build for build in builds}.values())
    return len(distinct), kernels.inspect_all(distinct, None)


def judge(listed: Listed, device: torch.device, backend: str | None) -> Verdict:
    name, op, case = listed
    if isinstance(case, str):
        return Verdict(name, op, "not supported", reason=case)
    chosen = None
    try:
        trial = case.build(device)
        try:
            chosen = explain(trial.function, *trial.args, **trial.kwargs, backend=backend).backend
        except TilewaveError as refusal:
            return Verdict(name, op, "not supported", reason=str(refusal))
        error = trial.error(trial.run(backend))
    except Exception as failure:  # a kernel that does not compile or launch has failed its case
        words = " ".join(str(failure).split())
        return Verdict(name, op, "FAIL", chosen, reason=f"{type(failure).__name__}: {words[-300:]}")
    nmse = error if math.isfinite(error) else None
    if error <= trial.limit:
        return Verdict(name, op, "OK", chosen, nmse, trial.limit)
    return Verdict(name, op, "FAIL", chosen, nmse, trial.limit, f"NMSE {error:.3g} > {trial.limit:.3g}")
