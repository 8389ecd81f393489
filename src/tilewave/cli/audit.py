"""`tilewave audit`."""

import json
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from tilewave import target as targets
from tilewave.cli.output import note, pattern, plain, table, tracked
from tilewave.errors import InvalidValueError, UnsupportedError
from tilewave.tools import files
from tilewave.tools.audit import baseline as baselines
from tilewave.tools.audit.logs import Log
from tilewave.tools.audit.record import UNKNOWN_TARGET, Kernel, Loop

FORMAT = {"format": "tilewave-audit", "version": 1}

_COLUMNS = {
    "target": "target",
    "op": "op",
    "name": "kernel",
    "registers": "registers",
    "accumulator_registers": "AGPRs",
    "scalar_registers": "SGPRs",
    "spills": "spills",
    "scalar_spills": "SGPR spills",
    "spill_load_bytes": "spill loads",
    "scratch_bytes": "scratch",
    "shared_bytes": "shared",
    "shared_limit": "limit",
    "occupancy": "waves/SIMD",
    "matrix_instruction": "matrix instruction",
}


def command(
    target: Annotated[
        list[str] | None, Option("--target", help="Chips, with commas; all by default. With --log, clang's target.")
    ] = None,
    log: Annotated[Path | None, Option("--log", help="Audit a clang or nvcc build log; - is standard input.")] = None,
    baseline: Annotated[Path | None, Option("--baseline", help="Fail only on what is worse than this.")] = None,
    save: Annotated[Path | None, Option("--save-baseline", help="Accept today's spills, and write them here.")] = None,
    most: Annotated[
        int | None, Option("--max-registers", min=1, help="Fail only where registers plus spills pass this.")
    ] = None,
    only: Annotated[str, Option("--only", help="Take the kernels that match this regular expression.")] = "",
    jobs: Annotated[int | None, Option("-j", "--jobs", min=1, help="Compilers to run at once.")] = None,
    verbose: Annotated[bool, Option("-v", "--verbose", help="Print the table with --baseline too.")] = False,
    as_json: Annotated[bool, Option("--json")] = False,
) -> None:
    """Report registers, spills and matrix instructions, with no GPU."""
    names = list(dict.fromkeys(name.strip() for given in target or [] for name in given.split(",")))
    chosen = pattern("--only", only)
    accepted = baselines.read(baseline) if baseline else None
    old = baselines.existing(save) if save else None
    found = _from_log(log, names, chosen) if log else _compiled(names, chosen, jobs)
    if not found:
        raise InvalidValueError(f"--only is {only!r}, which matches no kernel")
    audited = {kernel.target for kernel in found}

    def in_scope(entry: baselines.Entry) -> bool:
        return entry.target in audited and bool(chosen.search(entry.name))

    def expected(entry: baselines.Entry) -> bool:
        return in_scope(entry) or (UNKNOWN_TARGET in (entry.target, *audited) and bool(chosen.search(entry.name)))

    findings = []
    for kernel in found:
        worse = [] if save and not accepted else baselines.regressions(kernel, accepted)
        if most:
            worse = baselines.excesses(kernel, most, accepted)
        if problems := [*baselines.faults(kernel), *worse]:
            findings.append((kernel, ", ".join(problems)))
    unmatched = accepted.unmatched(found, expected) if accepted else []
    if save and old:
        note(f"{save} accepts {baselines.save(save, old, found, in_scope)} of {len(found)} kernels' spills or scratch")

    if as_json:
        listed = [{"name": kernel.name, "target": kernel.target, "problem": problem} for kernel, problem in findings]
        report = {"kernels": list(map(asdict, found)), "findings": listed, "unmatched": list(map(asdict, unmatched))}
        print(json.dumps(FORMAT | report, indent=1))
    else:
        if verbose or not accepted:
            print(_table(found), end="\n\n")
            if any(kernel.loops for kernel in found):
                print("Hot loops: a wave's instructions in one pass, and an estimate of the speed that they allow.\n")
                print(_loops_table(found), end="\n\n")
        for entry in unmatched:
            print(plain(f"The baseline's {entry.name!r} ({entry.target}) matches no kernel"))
        for kernel, problem in findings:
            print(plain(f"FAIL {kernel.target} {kernel.name}: {problem}"))
        print(f"{len(found)} kernels audited, {len(findings)} failed")
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for kernel, problem in findings:
            print(_annotation(kernel, problem), file=sys.stderr if as_json else sys.stdout)
    if findings:
        raise Exit(1)


def _from_log(path: Path, labels: list[str], chosen: re.Pattern[str]) -> list[Kernel]:
    log = Log(files.lines(path), ",".join(labels) or UNKNOWN_TARGET)
    if not (kernels := list(log)):
        raise InvalidValueError(
            f"{path} reports no kernel; build with -Rpass-analysis=kernel-resource-usage (clang) or -Xptxas -v (nvcc), "
            "save standard error too, and make sure that the files are really recompiled"
        )
    if log.guesses:
        note(
            "Parallel jobs printed kernels at the same moment, and their lines were matched by order. "
            "Ninja, or make -O, keeps each job's lines together."
        )
    return [kernel for kernel in kernels if chosen.search(kernel.name)]


def _compiled(names: list[str], chosen: re.Pattern[str], jobs: int | None) -> list[Kernel]:
    chips = [targets.named(name) for name in names or targets.TARGETS]
    os.environ.pop("TRITON_INTERPRET", None)  # under it, kernels cannot be compiled
    try:
        from tilewave.tools.audit import coverage, kernels
    except ImportError as error:
        raise UnsupportedError(f"the audit needs PyTorch and Triton (the `triton` extra): {error}") from None

    builds = [b for b in kernels.builds(list(coverage.cases()), chips) if chosen.search(b.name)]
    note(f"Compiling {len(builds)} kernels with Triton {kernels.TRITON}")
    return list(tracked(kernels.inspect_all(builds, jobs), "Compiled", len(builds)))


def _table(kernels: list[Kernel]) -> str:
    shown = [field for field in _COLUMNS if any(getattr(kernel, field) is not None for kernel in kernels)]
    rows = [["-" if (value := getattr(kernel, field)) is None else value for field in shown] for kernel in kernels]
    return table([_COLUMNS[field] for field in shown], rows)


def _loops_table(kernels: list[Kernel]) -> str:
    def estimate(loop: Loop) -> str:
        if loop.rate == "matrix":
            return f"{loop.bound:.0%} to {loop.overlapped_bound:.0%} of the matrix rate"
        return f"{loop.bound:.1f} to {loop.overlapped_bound:.1f} times the memory rate"

    kinds = ["matrix", "arithmetic", "shared", "memory", "barriers"]
    rows = [
        [
            kernel.target,
            kernel.name,
            *(getattr(loop, kind) for kind in kinds),
            "-" if loop.conflicts is None else loop.conflicts,
            estimate(loop),
        ]
        for kernel in kernels
        for loop in kernel.loops
    ]
    return table(["target", "kernel", *kinds, "conflicts", "estimated bound, from no overlap to full"], rows)


def _annotation(kernel: Kernel, problem: str) -> str:
    """A workflow command of GitHub Actions."""

    def escaped(text: str, special: str) -> str:
        return re.sub(f"[%\n{special}]", lambda match: f"%{ord(match[0]):02X}", plain(text))

    properties = {"title": "tilewave audit"}
    if kernel.location:
        file, line, column = kernel.location.rsplit(":", 2)
        file = file.removeprefix(os.environ.get("GITHUB_WORKSPACE", "\0") + "/")
        properties = {"file": file, "line": line, "col": column} | properties
    listed = ",".join(f"{key}={escaped(value, ':,')}" for key, value in properties.items())
    return f"::error {listed}::{escaped(f'{kernel.name} on {kernel.target}: {problem}', '')}"
