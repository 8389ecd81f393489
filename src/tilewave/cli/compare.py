"""`tilewave compare`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from tilewave.cli.output import note, plain, table
from tilewave.errors import InvalidValueError
from tilewave.tools import files
from tilewave.tools.results import wording
from tilewave.tools.results.comparison import Comparison, Row, compare

FORMAT = {"format": "tilewave-compare", "version": 1}


def command(
    paths: Annotated[
        list[Path], Argument(metavar="FILE...", help="Results, or a sweep's folder; - is standard input.")
    ],
    as_json: Annotated[bool, Option("--json")] = False,
    html: Annotated[Path | None, Option("--html", help="Also write a page with charts.")] = None,
    limit: Annotated[
        float | None, Option("--fail-below", help="Exit 1 on a real slowdown to below this ratio.")
    ] = None,
) -> None:
    """Put benchmark runs side by side, against the first."""
    from tilewave.tools.sweep.store import runs_in

    if limit is not None and not 0 < limit < math.inf:
        raise InvalidValueError(f"--fail-below is {limit}; it must be a ratio, such as 0.95")
    if html and html.exists() and any(path.exists() and html.samefile(path) for path in paths):
        raise InvalidValueError(f"--html is {html}, which is one of the inputs; give another file")
    notes: list[str] = []
    if paths.count(Path("-")) > 1:
        raise InvalidValueError("- is given twice, and standard input can be read only once")
    runs = [run for path in paths for run in runs_in(path, notes)]
    comparison, failures = compare(runs), []
    if limit:
        failures = [f"the variant {run.facts['variant']} has no results" for run in runs if not run.measurements]
        failures += _failures(comparison, limit) if len(comparison.runs) > 1 or not failures else []
    if html:
        from tilewave.tools.results import page

        files.write(html, plain(page.render(comparison, notes)))
    if as_json:
        print(json.dumps(_report(comparison) | {"failures": failures, "notes": notes}, indent=1))
    else:
        _print(comparison, failures)
    for line in notes:
        note(line)
    if failures:
        raise Exit(1)


def _failures(comparison: Comparison, limit: float) -> Iterator[str]:
    """A gate that compared nothing must not pass."""
    if len(comparison.runs) < 2:
        raise InvalidValueError("--fail-below needs two runs or more, and there is one")
    for run in range(1, len(comparison.runs)):
        if not (ratios := comparison.ratios(run)):
            yield f"run {run + 1} has no test in common with run 1"
        for row, ratio in ratios:
            if ratio.is_below(limit):
                yield f"run {run + 1} is {wording.ratio(ratio)} on {row.name}, below {limit:g}"


def _print(comparison: Comparison, failures: list[str]) -> None:
    runs, rows = range(len(comparison.runs)), comparison.rows
    if shared := comparison.shared():
        print(plain(shared).replace("\n", " "))
    for number, run in enumerate(comparison.runs, 1):
        print(plain(f"Run {number}: {run.label}").replace("\n", " "))
    columns = [name for name in ("model", "settings", "test") if any(getattr(row, name) for row in rows)]

    def cells(row: Row) -> Iterator[str]:
        yield from (getattr(row, name) for name in columns)
        for run in runs:
            yield from [wording.speed(row.cells[run]), wording.ratio(row.ratio(run))][: 2 if run else 1]

    header = [*columns, "run 1", *(title for run in runs[1:] for title in (f"run {run + 1}", f"{run + 1} / 1"))]
    print(f"\n{table(header, (list(cells(row)) for row in rows))}\n")
    legend = [wording.LEGEND] if len(runs) > 1 else ["There is one run, and nothing to compare it with."]
    for line in (*legend, *wording.remarks(comparison), *(f"FAIL: {failure}" for failure in failures)):
        print(plain(line).replace("\n", " "))


def _report(comparison: Comparison) -> dict[str, Any]:
    def result(row: Row, run: int) -> dict[str, Any] | None:
        if (cell := row.cells[run]) is None:
            return None
        figures: dict[str, Any] = {
            "per_second": cell.mean,
            "deviation": cell.deviation,
        }
        ratio = row.ratio(run)
        return figures | (
            {"ratio": ratio.value, "uncertainty": ratio.uncertainty, "verdict": ratio.verdict} if ratio else {}
        )

    runs = range(len(comparison.runs))
    return FORMAT | {
        "runs": [{"label": run.label, "time": run.time or None, "facts": run.facts} for run in comparison.runs],
        "tests": [
            {"model": row.model, "settings": row.settings, "test": row.test, "results": [result(row, n) for n in runs]}
            for row in comparison.rows
        ],
        "unmatched": [{"test": row.name, "runs": present} for row, present in comparison.unmatched()],
        "findings": comparison.findings(),
    }
