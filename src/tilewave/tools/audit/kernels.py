"""Cross-compiles the launches that tilewave would make, in parallel. Triton's cache on disk serves repeats."""

import multiprocessing
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from tilewave.runtime import compiler
from tilewave.runtime.dispatch import explain
from tilewave.runtime.launch import Launch
from tilewave.target import Target
from tilewave.tools.audit import binary, coverage
from tilewave.tools.audit.record import Kernel


@dataclass(frozen=True)
class Build:
    name: str
    op: str
    launch: Launch
    target: Target


def builds(targets: Sequence[Target], only: re.Pattern[str]) -> list[Build]:
    """One for each distinct binary: of the back end that would be chosen, and of the portable one."""
    found: dict[str, Build] = {}
    trials = [(name, case.op, case.build(torch.device("meta"))) for name, case in coverage.cases()]
    for target in targets:
        for case_name, op, trial in trials:
            for backend in ("triton", None):
                report = explain(trial.function, *trial.args, **trial.kwargs, target=target.name, backend=backend)
                for launch in report.plan.launches:
                    build = Build(f"{launch.name} {case_name}", op, launch, target)
                    found.setdefault(compiler.identity(launch, target), build)
    return [build for build in found.values() if only.search(f"{build.op} {build.name}")]


def inspect(build: Build) -> Kernel:
    launch, names = build.launch, (build.name, build.op, build.target.name)
    try:
        compiled = compiler.build(launch, build.target)
    except Exception as error:  # the compiler's stages each raise their own kind
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        return Kernel(*names, None, 0, 0, None, error=(str(cause).strip() or repr(cause)).splitlines()[-1])
    tile = launch.detail if launch.multiplies else None
    return Kernel(
        *names, **binary.figures(compiled, build.target), needs_matrix_instruction=launch.multiplies, tile=tile
    )


_pending: Sequence[Build] = ()  # kernels cannot be pickled, so forked workers find theirs here


def _inspect_pending(index: int) -> Kernel:
    return inspect(_pending[index])


def inspect_all(chosen: Sequence[Build], jobs: int | None) -> Iterator[Kernel]:
    global _pending
    _pending = chosen
    pool = ProcessPoolExecutor(jobs or len(os.sched_getaffinity(0)), multiprocessing.get_context("fork"))
    try:
        yield from pool.map(_inspect_pending, range(len(chosen)))
    finally:
        pool.shutdown(cancel_futures=True)
