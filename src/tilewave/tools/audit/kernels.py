"""Cross-compiles the launches that tilewave would make, in parallel. Triton's cache on disk serves repeats."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import product

import torch

from tilewave.errors import UnsupportedError
from tilewave.ops.case import Case
from tilewave.runtime.compat import compiler
from tilewave.runtime.dispatch import explain
from tilewave.runtime.launch import Launch
from tilewave.target import Target
from tilewave.tools.audit import binary, loops
from tilewave.tools.audit.record import Kernel

TRITON = compiler.VERSION


@dataclass(frozen=True)
class Build:
    name: str
    op: str
    launch: Launch
    target: Target
    identity: str


def builds(
    cases: Sequence[tuple[str, Case]], targets: Sequence[Target], backends: Sequence[str | None] = ("triton", None)
) -> list[Build]:
    """One for each distinct binary, by default of the portable back end and of the one that would be chosen."""
    found: dict[str, Build] = {}
    trials = [(name, case.op, case.build(torch.device("meta"))) for name, case in cases]
    for target, (case_name, op, trial), backend in product(targets, trials, backends):
        report = explain(trial.function, *trial.args, **trial.kwargs, target=target.name, backend=backend)
        for launch in report.plan.launches:
            build = Build(f"{launch.name} {case_name}", op, launch, target, compiler.identity(launch, target))
            found.setdefault(build.identity, build)
    return list(found.values())


def inspect(build: Build) -> Kernel:
    launch, names = build.launch, (build.name, build.op, build.target.name)
    try:
        compiled = compiler.build(launch, build.target)
    except Exception as error:  # the compiler's stages each raise their own kind
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        reason = (str(cause).strip() or repr(cause)).splitlines()[-1]
        return Kernel(*names, None, 0, None, None, error=f"does not compile: {reason}")
    tile = launch.detail if launch.multiplies else None
    hot = tuple(loops.hot_loops(compiled, build.target, launch.step)) if launch.step else ()
    figures = binary.figures(compiled, build.target)
    return Kernel(*names, **figures, needs_matrix_instruction=launch.multiplies, tile=tile, loops=hot)


_pending: Sequence[Build] = ()  # kernels cannot be pickled, so forked workers find theirs here


def _inspect_pending(index: int) -> Kernel:
    return inspect(_pending[index])


def inspect_all(chosen: Sequence[Build], jobs: int | None) -> Iterator[Kernel]:
    global _pending
    _pending = chosen
    pool = ProcessPoolExecutor(jobs or len(os.sched_getaffinity(0)), multiprocessing.get_context("fork"))
    try:
        yield from pool.map(_inspect_pending, range(len(chosen)))
    except BrokenProcessPool:
        raise UnsupportedError("a compiler process died; if memory ran out, run fewer at once") from None
    finally:
        pool.shutdown(cancel_futures=True)
