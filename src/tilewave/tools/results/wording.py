"""The cells of a comparison in words, for the terminal and the page alike."""

from tilewave.tools.results.comparison import Comparison, Ratio
from tilewave.tools.results.record import Measurement

LEGEND = "Ratios are against run 1, and above 1 is faster. ± on a ratio is its noise; ~ marks one within that."


def speed(cell: Measurement | None) -> str:
    if cell is None:
        return "-"
    if cell.unit == "µs":
        return f"{1e6 / cell.mean:.1f} µs"
    return f"{cell.mean:.2f}" + ("" if cell.deviation is None else f" ± {cell.deviation:.2f}")


def ratio(value: Ratio | None) -> str:
    if value is None:
        return "-"
    spread = (
        ""
        if value.uncertainty is None
        else f" ± {max(value.uncertainty, 0.001):.{2 if value.uncertainty >= 0.01 else 3}f}"
    )
    return f"{value.value:.2f}x{spread}{' ~' * (value.verdict == 'same')}"


def remarks(comparison: Comparison) -> list[str]:
    lines = comparison.findings()
    for row, runs in comparison.unmatched():
        lines.append(f"No counterpart: {row.name} is only in run{'s' * (len(runs) > 1)} {', '.join(map(str, runs))}.")
    ratios = [one for run in range(len(comparison.runs)) for _, one in comparison.ratios(run)]
    if any(one.uncertainty is None for one in ratios):
        lines.append("A ratio with no ± comes from single measurements, whose noise is unknown.")
    return lines
