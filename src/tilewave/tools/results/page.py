"""A comparison as one HTML page, with no script and nothing to fetch."""

import io
import re
import warnings
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from tilewave.tools.results import wording
from tilewave.tools.results.comparison import Comparison, Row
from tilewave.tools.results.record import Measurement

MAX_CHARTS, MAX_LINES = 24, 8

COLOURS = ("#3b82d6", "#e0762c", "#2ea36b", "#d4508f", "#8d6bd9", "#b8962e", "#23a5b5", "#8a8f98")
_MARKERS = "osD^vPX*"
_INK = "#010203"  # stands for the page's own text colour, so that charts follow dark mode
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "tilewave", "font.size": 10, "font.family": "sans-serif"}
_STYLE |= dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK)


class Chart(NamedTuple):
    """Text from the files stays in the title and the legend, which the template escapes. The picture has none."""

    title: str
    legend: list[tuple[str, str]]
    picture: Markup


Lines = dict[str, list[tuple[int, Measurement]]]


def render(comparison: Comparison, notes: list[str]) -> str:
    groups: dict[str, list[Row]] = {}
    for row in comparison.rows:
        groups.setdefault(" ".join(filter(None, (row.model, row.settings, row.first.shallow_test))), []).append(row)
    sections, left_out = {}, 0
    for heading, plots in (
        ("Against depth", _by_depth(comparison, groups)),
        ("Across runs", _by_run(comparison, groups)),
    ):
        planned = list(plots)
        sections[heading] = [_chart(*plot) for plot in planned[:MAX_CHARTS]]
        left_out += len(planned[MAX_CHARTS:]) + sum(len(plot[1]) > MAX_LINES for plot in planned[:MAX_CHARTS])
    if left_out:
        notes = [*notes, f"Only {MAX_CHARTS} charts of {MAX_LINES} lines are drawn for each kind; the table is whole."]
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(comparison=comparison, wording=wording, sections=sections, notes=notes)


def _by_depth(comparison: Comparison, groups: dict[str, list[Row]]) -> Iterator[tuple[str, Lines, str, dict[int, str]]]:
    for title, rows in groups.items():
        rows = sorted(rows, key=lambda row: row.first.depth)
        lines = {
            f"{index + 1}: {run.label}": [(cell.depth, cell) for row in rows if (cell := row.cells[index])]
            for index, run in enumerate(comparison.runs)
        }
        if len(rows) > 1:
            yield title, {name: points for name, points in lines.items() if points}, "tokens of context", {}


def _by_run(comparison: Comparison, groups: dict[str, list[Row]]) -> Iterator[tuple[str, Lines, str, dict[int, str]]]:
    runs = comparison.runs
    dated = all(re.match(r"\d{4}-\d\d-\d\d", run.time) for run in runs)
    order = sorted(range(len(runs)), key=lambda index: runs[index].time if dated else "")
    days = len({run.time[:10] for run in runs}) > 1 and dated
    ticks = {x: f"{index + 1}" + (f"\n{runs[index].time[5:10]}" if days else "") for x, index in enumerate(order)}
    for title, rows in groups.items() if len(runs) > 1 else ():
        lines = {row.test: [(x, cell) for x, index in enumerate(order) if (cell := row.cells[index])] for row in rows}
        yield title, lines, "run, in time order" if dated else "run, in the order given", ticks


def _chart(title: str, lines: Lines, axis: str, ticks: dict[int, str]) -> Chart:
    shown = list(lines.items())[:MAX_LINES]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(4.2, 2.8), layout="constrained")
        axes = figure.add_subplot()
        for (_, points), colour, marker in zip(shown, COLOURS, _MARKERS, strict=False):
            x, means, spreads = zip(*((x, cell.mean, cell.deviation or 0) for x, cell in points), strict=True)
            axes.errorbar(x, means, spreads, color=colour, marker=marker, markersize=4, capsize=2)
        if ticks:
            kept = list(ticks)[:: -(-len(ticks) // 7)]
            axes.set_xticks(kept, [ticks[x] for x in kept])
        unit = "calls" if shown[0][1][0][1].unit == "µs" else "tokens"
        axes.set(xlabel=axis, ylabel=f"{unit} a second", ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color=_INK, alpha=0.15)
        picture = io.StringIO()
        figure.savefig(
            picture, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = picture.getvalue()
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :]).replace(_INK, "currentColor")
    return Chart(title, [(name, colour) for (name, _), colour in zip(shown, COLOURS, strict=False)], Markup(svg))
