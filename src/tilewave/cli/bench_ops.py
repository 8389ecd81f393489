"""`tilewave bench-ops`."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from tilewave.cli.output import pattern, plain, table, tracked
from tilewave.errors import InvalidValueError

FORMAT = {"format": "tilewave-bench-ops", "version": 1}


class Output(StrEnum):
    md = "md"
    json = "json"


def command(
    suite: Annotated[
        Path | None, Option("--suite", help="A JSON list of cases, in place of the built-in ones.")
    ] = None,
    only: Annotated[str, Option("--only", help="Time the cases whose name matches this regular expression.")] = "",
    backend: Annotated[str | None, Option("-b", "--backend", help="Force hopper, triton, cpu or torch.")] = None,
    output: Annotated[Output, Option("-o", "--output")] = Output.md,
) -> None:
    """Time the kernels beside every installed peer and the card's ceilings."""
    wanted = pattern("--only", only)
    from tilewave.runtime import arguments, backends
    from tilewave.tools import bench_ops, machine, suites

    backends.check_backend(backend)
    device = arguments.device(None)
    cases = suites.read(suite) if suite else suites.built_in(device)
    chosen = {name: case for name, case in cases.items() if wanted.search(name)}
    if not chosen:
        raise InvalidValueError(f"--only is {only!r}, which matches none of {', '.join(cases)}")
    ceilings, host = bench_ops.ceilings(device), machine.describe(device)
    timed = tracked(chosen.items(), "Timing", len(chosen))
    results = [result for name, case in timed for result in bench_ops.measure(name, case, device, backend, ceilings)]

    if output is Output.json:
        print(
            json.dumps(FORMAT | host | {"ceilings": asdict(ceilings), "results": list(map(asdict, results))}, indent=1)
        )
    else:
        print(plain(", ".join(f"{key} {value}" for key, value in host.items() if value)))
        print(
            f"Ceilings: {ceilings.tflops:.4g} TFLOP/s, read {ceilings.read_tbps:.3g} TB/s, "
            f"copy {ceilings.copy_tbps:.3g} TB/s\n"
        )
        rows = [
            (
                r.case,
                r.implementation,
                f"{r.us:.1f}",
                f"{r.tflops:.4g}",
                f"{r.tbps:.3g}",
                f"{r.share_of_ceiling:.0%}",
                "",
            )
            if r.us
            else (r.case, r.implementation, "", "", "", "", r.failure)
            for r in results
        ]
        print(table(["case", "implementation", "µs", "TFLOP/s", "TB/s", "of ceiling", "not timed"], rows))
    if any(result.failure for result in results if result.implementation.startswith("tilewave")):
        raise Exit(1)
