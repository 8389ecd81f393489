"""Draws attention-h100.svg from the first table of performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
NO_REAL_PEER = "4k-d512"


def speeds() -> dict[str, float]:
    paragraphs = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n\n")
    table = next(paragraph for paragraph in paragraphs if paragraph.startswith("| Case |"))
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    return {row[0]: float(row[-1]) for row in rows if row[0] != NO_REAL_PEER}


if __name__ == "__main__":
    cases = speeds()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilewave", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 5.2), layout="constrained")
    colours = ["#2a7ab0" if speed >= 1 else "#c8553d" for speed in cases.values()]
    bars = axes.barh(list(cases), [speed - 1 for speed in cases.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{speed:.2f}" for speed in cases.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(min(cases.values()) - 0.05, max(cases.values()) + 0.05), ylim=(len(cases) - 0.4, -0.6))
    axes.set_xlabel("tilewave's speed over the best peer's, on an H100")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "attention-h100.svg", metadata={"Date": None})
