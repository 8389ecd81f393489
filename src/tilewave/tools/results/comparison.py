"""Lines runs up test by test, against the first."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, takewhile
from pathlib import PurePath
from typing import Literal

from tilewave.errors import InvalidValueError
from tilewave.tools.results.record import Measurement, Run

MAX_RUNS, MAX_CELLS = 1000, 200_000

# Deviations in a 95% interval of the mean, at llama-bench's five repetitions. Its tables and csv do not give their
# count, so all formats use this one, and the same figures get the same verdict.
_COVERAGE = 2.78 / math.sqrt(5)


@dataclass(frozen=True)
class Ratio:
    value: float  # above 1 is faster
    uncertainty: float | None  # None if neither side was repeated

    @property
    def verdict(self) -> Literal["faster", "slower", "same"]:
        if abs(self.value - 1) <= max(self.uncertainty or 0, 0.005):
            return "same"
        return "faster" if self.value > 1 else "slower"

    def is_below(self, limit: float) -> bool:
        return self.value < limit and self.verdict != "same" if limit <= 1 else self.value < limit


@dataclass(frozen=True)
class Row:
    model: str
    settings: str  # those that tell this row from others of its test
    test: str
    cells: list[Measurement | None]  # one for each run

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.model, self.settings, self.test)))

    @property
    def first(self) -> Measurement:
        return next(cell for cell in self.cells if cell)

    def ratio(self, run: int) -> Ratio | None:
        base, other = self.cells[0], self.cells[run]
        if not run or not base or not other:
            return None
        value = other.mean / base.mean
        spreads = [one.deviation / one.mean for one in (base, other) if one.deviation]
        return Ratio(value, value * _COVERAGE * math.hypot(*spreads) if spreads else None)


@dataclass(frozen=True)
class Comparison:
    runs: list[Run]
    rows: list[Row]

    def ratios(self, run: int) -> list[tuple[Row, Ratio]]:
        return [(row, ratio) for row in self.rows if (ratio := row.ratio(run))]

    def findings(self) -> list[str]:
        """Runs whose prompts got faster while their generation got slower, or the other way round."""
        found = []
        for index, run in enumerate(self.runs):
            phases: dict[tuple[str, str], Ratio] = {}
            for row, ratio in sorted(self.ratios(index), key=lambda pair: abs(math.log(pair[1].value))):
                if "+" not in row.test and row.first.unit == "t/s":
                    phases["prompts" if row.test.startswith("p") else "generation", ratio.verdict] = ratio
            for gains, loses in (("prompts", "generation"), ("generation", "prompts")):
                if (gain := phases.get((gains, "faster"))) and (loss := phases.get((loses, "slower"))):
                    found.append(
                        f"Run {index + 1} ({run.label}): {gains} got faster ({gain.value:.2f}x) but {loses} got "
                        f"slower ({loss.value:.2f}x)."
                    )
        return found

    def shared(self) -> str:
        """The model, hardware and build, as far as all runs that name them agree."""
        names = ("model", "GPU", "device", "backend", "build")
        values = {name: {run.facts[name] for run in self.runs if name in run.facts} for name in names}
        return ", ".join(_words(name, *seen) for name, seen in values.items() if len(seen) == 1)

    def unmatched(self) -> list[tuple[Row, list[int]]]:
        """Rows that some runs lack, with the numbers of the runs that have them."""
        return [(row, [n for n, cell in enumerate(row.cells, 1) if cell]) for row in self.rows if not all(row.cells)]


def compare(runs: Sequence[Run]) -> Comparison:
    """A setting that varies within a run is part of its tests' names. One that varies only between runs labels them."""
    runs = [run for run in runs if run.measurements]
    if len(runs) > MAX_RUNS:
        raise InvalidValueError(f"there are {len(runs)} runs, and the limit is {MAX_RUNS}")
    models = _model_names(runs)
    runs = _by_machine(runs, models)
    swept = list(dict.fromkeys(name for run in runs for name in _swept(run, models)))
    # If each run has one model, and they differ, then models are what is being compared.
    own_models = [{models[id(one)] for one in run.measurements} for run in runs]
    by_model = any(len(names) > 1 for names in own_models)

    cells: dict[tuple[str, str, str], list[Measurement | None]] = {}
    for index, run in enumerate(runs):
        for one in run.measurements:
            settings = " ".join(f"{name}={one.settings[name]}" for name in swept if name in one.settings)
            key = (models[id(one)] if by_model else "", settings, one.test)
            while (row := cells.setdefault(key, [None] * len(runs)))[index]:  # nothing is dropped, even a twin
                key = (key[0], f"{key[1]} (again)".strip(), key[2])
            row[index] = one
            if len(cells) * len(runs) > MAX_CELLS:
                raise InvalidValueError(f"the table would have more than the limit of {MAX_CELLS} cells")
    _label(runs, swept, [{} if by_model else {"model": next(iter(names))} for names in own_models])
    return Comparison(list(runs), [Row(*key, row) for key, row in cells.items()])


def _by_machine(runs: Sequence[Run], models: dict[int, str]) -> list[Run]:
    """Where files have models in common, and none has two runs of one model, each file is one run."""
    files = [list(members) for _, members in groupby(runs, lambda run: run.facts.get("file") or id(run))]
    names = [[name for run in members for name in {models[id(one)] for one in run.measurements}] for members in files]
    is_shared = len(set(chain(*names))) < sum(len(set(members)) for members in names)
    if not is_shared or any(len(set(members)) < len(members) for members in names):
        return list(runs)
    return [
        Run(
            [one for run in members for one in run.measurements],
            {
                name: value
                for name, value in members[0].facts.items()
                if all(run.facts.get(name) == value for run in members)
            },
        )
        for members in files
    ]


def _model_names(runs: Sequence[Run]) -> dict[int, str]:
    """One name for all measurements that share a file name or a size, and different names for different models.

    A size that two files of one run have is no model's own.
    """
    holders = Counter(
        (index, key)
        for index, run in enumerate(runs)
        for keys in {one.model_keys for one in run.measurements}
        for key in keys
    )
    shared = {key for (_, key), count in holders.items() if count > 1}
    by_key: dict[str, str] = {}
    names, taken = {}, set()
    for one in (one for run in runs for one in run.measurements):
        keys = sorted(one.model_keys - shared) or sorted(one.model_keys) or [one.model]
        name = next((by_key[key] for key in keys if key in by_key), None)
        if name is None:
            name = f"{one.model} ({keys[-1]})" if one.model in taken else one.model
        taken.add(name)
        by_key |= {key: name for key in keys if key not in by_key}
        names[id(one)] = name
    return names


def _swept(run: Run, models: dict[int, str]) -> Iterable[str]:
    firsts: dict[tuple[str, str], Measurement] = {}
    for one in run.measurements:
        first = firsts.setdefault((models[id(one)], one.test), one)
        yield from (name for name, value in one.settings.items() if first.settings.get(name, value) != value)


def _label(runs: Sequence[Run], swept: list[str], extra: list[dict[str, str]]) -> None:
    """Each run is labelled by what differs between runs. File names serve where nothing else tells them apart."""
    described = []
    folders = (PurePath(run.facts["file"]).parent.parts for run in runs if "file" in run.facts)
    common = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    for run, more in zip(runs, extra, strict=True):
        values: dict[str, dict[str, None]] = {}
        for one in run.measurements:
            for name, value in (one.facts | one.settings).items():
                values.setdefault(name, {})[value] = None
        joined = {name: "/".join(list(seen)[:4]) for name, seen in values.items() if name not in swept}
        run.facts = {name: value for name, value in (run.facts | more | joined).items() if value or name[0] == "$"}
        if "file" in run.facts:  # a published page need not show where its files lay
            run.facts["file"] = str(PurePath(*PurePath(run.facts["file"]).parts[common:]))
        described.append(run.facts)

    def differs(name: str) -> bool:
        """That one format leaves a fact out is no difference. That a command sets no variable is one."""
        absent = [None] if name[0] == "$" or name in ("title", "variant") else []
        return len({value for facts in described for value in ([facts[name]] if name in facts else absent)}) > 1

    names = [name for name in dict.fromkeys(name for facts in described for name in facts) if differs(name)]
    if all("variant" in facts for facts in described):
        names = [name for name in names if name in ("variant", "sweep")] or ["variant"]
    telling = sorted((name for name in names if name not in ("file", "flags")), key=lambda name: name[0] != "$")
    for last_resort in ([], ["flags"], ["file"], ["flags", "file"]):
        shown = telling + [name for name in last_resort if name in names]
        labels = [", ".join(_words(name, facts[name]) for name in shown if name in facts) for facts in described]
        if len(set(labels)) == len(labels):
            break
    for run, label in zip(runs, labels, strict=True):
        run.label = label or run.facts.get("file", "")


def _words(name: str, value: str) -> str:
    if name in ("file", "title", "program", "flags", "variant", "sweep", "model", "backend", "GPU", "device"):
        return value
    return f"build {value}" if name == "build" else f"{name.removeprefix('$')}={value}"
