"""A folder of results: one JSON file for each job that has ended."""

import json
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewave.errors import InvalidValueError
from tilewave.tools import files
from tilewave.tools.results import reading
from tilewave.tools.results.record import Measurement, Run

FORMAT = {"format": "tilewave-sweep-result", "version": 1}
MAX_FILES = 50_000

_FIELDS = {"variant": str, "position": int, "model": str, "depth": int, "status": str, "reason": str, "started": str}
_FIELDS |= {"output": str, "command": list, "environment": dict}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Two sweeps in one folder would do the same work, and slow each other."""
    import fcntl  # which Windows lacks, and reading results does not need

    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InvalidValueError(f"{folder} cannot hold results: {error.strerror}") from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidValueError(f"another sweep is writing to {folder}") from None
        yield
    finally:
        os.close(handle)


def save(path: Path, result: dict[str, Any]) -> None:
    files.write(path, json.dumps(result, indent=1) + "\n")


def load(path: Path) -> dict[str, Any] | None:
    """None for a file that is something else."""
    text = files.read(path, reading.MAX_CHARACTERS)
    if f'"{FORMAT["format"]}"' not in text:
        return None
    try:
        result = json.loads(text)
        if result["version"] != FORMAT["version"]:
            raise InvalidValueError(f"{path} has version {result['version']!r:.20}; upgrade tilewave")
        if wrong := [name for name, kind in _FIELDS.items() if not isinstance(result[name], kind)]:
            raise TypeError(f"{wrong[0]} has the wrong type")
    except InvalidValueError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InvalidValueError(f"{path} is damaged ({error}); delete it, and the sweep measures it again") from None
    return result


def runs_in(path: Path, notes: list[str]) -> list[Run]:
    """The runs of a file, of a sweep's folder, or of a folder of such folders. A variant's may have no results."""
    if not path.is_dir():
        result = load(path) if path.suffix == ".json" and path.is_file() else None
        return reading.read(path, notes) if result is None else _sweep_runs(path, [result], notes)
    found = sorted(p for p in [*path.glob("*"), *path.glob("*/*.json")] if p.is_file() and not p.name.startswith("."))
    if len(found) > MAX_FILES:
        raise InvalidValueError(f"{path} has {len(found)} files, and the limit is {MAX_FILES}")
    sweeps: dict[Path, list[dict[str, Any]]] = {}
    others = []
    for file in found:
        if file.suffix == ".json" and (result := load(file)):
            sweeps.setdefault(file.parent, []).append(result)
        elif file.suffix in (".json", ".jsonl", ".csv", ".md", ".txt", ".log"):
            others += reading.parse(files.read(file, reading.MAX_CHARACTERS), str(file), notes)
    in_order = sorted(sweeps.items(), key=lambda pair: min(result["started"] for result in pair[1]))
    runs = [run for folder, results in in_order for run in _sweep_runs(folder, results, notes)] + others
    if not any(run.measurements for run in runs):
        raise InvalidValueError(f"{path} holds no results" + "".join(f"; {note}" for note in notes[:1]))
    return runs


def _sweep_runs(folder: Path, results: list[dict[str, Any]], notes: list[str]) -> list[Run]:
    """A run for each variant. One whose command or environment was edited between resumptions gives a run each way."""
    variants: dict[str, tuple[dict[str, str], dict[Any, list[Measurement]]]] = {}
    for result in sorted(results, key=lambda result: (result["position"], result["depth"], result["started"])):
        name = f"{result['variant']} on {result['model']} at depth {result['depth']}"
        if result["status"] != "ok":
            notes.append(f"{name} {result['status']}: {result['reason']}")
        variant_words = result["command"][: -6 if result["depth"] else -4]
        facts = {
            "sweep": folder.resolve().name,
            "variant": result["variant"],
            "flags": " ".join(map(str, variant_words)),
        }
        facts |= {f"${key}": str(value) for key, value in result["environment"].items()}
        tests = variants.setdefault(json.dumps(facts), (facts, {}))[1]
        for one in (one for run in reading.parse(result["output"], name, notes) for one in run.measurements):
            one.time = result["started"][:19] + "Z"
            tests.setdefault((result["model"], one.test, *one.settings.items()), []).append(one)
    return [Run(list(map(_pooled, tests.values())), facts) for facts, tests in variants.values()]


def _pooled(rounds: list[Measurement]) -> Measurement:
    """The spread between rounds includes drift, and counts where it exceeds that within them."""
    if len(rounds) == 1:
        return rounds[0]
    means = [one.mean for one in rounds]
    within = statistics.fmean(one.deviation or 0 for one in rounds)
    deviation = max(statistics.stdev(means), within)
    return replace(rounds[0], mean=statistics.fmean(means), deviation=deviation)
