"""Reads kernels' resources from a build log: clang's resource-usage remarks, and the output of `ptxas -v`.

Both compilers print a kernel as a fixed run of lines, of which only the first has its name. Parallel jobs interleave
those runs, so each line goes to a kernel that is waiting for just that line.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from tilewave.tools.audit.names import identify
from tilewave.tools.audit.record import UNKNOWN_TARGET, Kernel, worst

MAX_OPEN = 256  # kernels that may be part-way through their lines at once

# clang's labels, with the step at which each comes and the figure that it gives.
_REMARKS = {
    "SGPRs": (1, "scalar_registers"),
    "TotalSGPRs": (1, "scalar_registers"),
    "VGPRs": (2, "registers"),
    "AGPRs": (3, "accumulator_registers"),
    "ScratchSize [bytes/lane]": (4, "scratch_bytes"),
    "ScratchSize [bytes/thread]": (4, "scratch_bytes"),
    "Occupancy [waves/SIMD]": (5, "occupancy"),
    "SGPRs Spill": (6, "scalar_spills"),
    "VGPRs Spill": (7, "spills"),
    "LDS Size [bytes/block]": (8, "shared_bytes"),
}
_PLACE = r"(?P<file>(?:[A-Za-z]:)?[^\s:]{1,400})[:(](?P<line>\d{1,9})[:,](?P<column>\d{1,9})\)? ?:"
_PLACE_BEFORE = re.compile(rf"(?:^|(?<=[\s>])){_PLACE}\s*$")
_LABEL = "|".join(map(re.escape, ["Function Name", *_REMARKS]))
_REMARK = re.compile(rf"remark:\s*(?:(?P<place>{_PLACE})\s*)?(?P<label>{_LABEL}): +(?P<value>[\w$.]+)")
_ENTRY = re.compile(r"Compiling entry function '([\w$.]+)' for '(\w+)'")
_PROPERTIES = re.compile(r"Function properties for ([\w$.]+)")
_FRAME = re.compile(r"\b(\d{1,9}) bytes stack frame, (\d{1,9}) bytes spill stores, (\d{1,9}) bytes spill loads")
_USED = re.compile(r"Used (\d{1,9}) registers")
_SHARED = re.compile(r"\b(\d{1,9}) bytes smem")
_TIME = re.compile(r"\d+(?:[-:.,T]\d+)+")
_NUMBERED = re.compile(r"#\d+|\d+>")  # a job of BuildKit or of MSBuild
_PTXAS = "ptxas"  # stands in for the source location that its lines lack


@dataclass
class _Open:
    symbol: str
    target: str
    place: str
    job: str
    fed: int  # when it got its last line
    step: int = 0
    run: int = 1  # how many lines in a row were its own
    last_step: int = 8
    figures: dict[str, int] = field(default_factory=dict)


class Log:
    """The kernels of a log. Builds of one kernel for one target, and its overloads, keep the worst of each figure."""

    def __init__(self, lines: Iterable[str], label: str = UNKNOWN_TARGET) -> None:
        self._label, self._ptxas_target = label, label
        self._target_is_known = True  # of the file that ptxas is compiling
        self._unplaced: list[_Open] = []  # functions that came before the kernel that names their target
        self._open: list[_Open] = []
        self._done: dict[tuple[str, str], Kernel] = {}
        self._clock, self._now = count(1), 0
        self.guesses = 0  # lines that two kernels of indistinguishable jobs were waiting for
        for line in lines:
            if "remark:" in line:
                self._read_remarks(line)
            elif "ptxas" in line or "stack frame" in line:
                self._read_ptxas(line)
        while self._open:
            self._close(self._open[0])
        self._place(self._ptxas_target)

    def __iter__(self) -> Iterator[Kernel]:
        return (self._done[key] for key in sorted(self._done))

    def _read_remarks(self, line: str) -> None:
        for remark in _REMARK.finditer(line):
            before = line[max(0, remark.start() - 500) : remark.start()]
            spot = remark if remark["place"] else _PLACE_BEFORE.search(before)
            place = ":".join(spot.group("file", "line", "column")) if spot else ""
            job = _job(before[: spot.start()] if spot and spot is not remark else before)
            label, value = remark.group("label", "value")
            if label == "Function Name":
                self._begin(value, self._label, place, job)
            else:
                step, name = _REMARKS[label]
                # A figure that depends on another function is printed as an expression, and stays unknown.
                self._feed(place, job, step, {name: int(value)} if value.isdecimal() and len(value) < 10 else {})

    def _read_ptxas(self, line: str) -> None:
        job = _job(line.partition("ptxas")[0][:500])
        if "bytes gmem" in line:  # with which each file and target begins
            self._place(self._ptxas_target)
            self._target_is_known = False
        elif found := _ENTRY.search(line):
            self._ptxas_target, self._target_is_known = found[2], True
            self._place(found[2])
            self._begin(found[1], found[2], _PTXAS, job).last_step = 3
        elif found := _PROPERTIES.search(line):
            if not any(kernel.symbol == found[1] and kernel.step == 0 for kernel in self._open):
                target = self._ptxas_target if self._target_is_known else ""
                self._begin(found[1], target, _PTXAS, job).last_step = 2  # a function that kernels call
            self._feed(_PTXAS, job, 1, {}, found[1])
        elif found := _FRAME.search(line):
            figures = dict(zip(("scratch_bytes", "spills", "spill_load_bytes"), map(int, found.groups()), strict=True))
            self._feed(_PTXAS, _job(line[: found.start()][:500]), 2, figures)
        elif found := _USED.search(line):
            shared = _SHARED.search(line)
            self._feed(_PTXAS, job, 3, {"registers": int(found[1]), "shared_bytes": int(shared[1]) if shared else 0})

    def _begin(self, symbol: str, target: str, place: str, job: str) -> _Open:
        if len(self._open) == MAX_OPEN:
            self._close(self._open[0])
        self._now = next(self._clock)
        self._open.append(_Open(symbol, target, place, job, self._now))
        return self._open[-1]

    def _feed(self, place: str, job: str, step: int, figures: dict[str, int], symbol: str | None = None) -> None:
        earlier = [k for k in self._open if k.place == place and k.step < step and symbol in (None, k.symbol)]
        # Other prefixes may change from line to line, as a counter does.
        earlier = [kernel for kernel in earlier if kernel.job == job] or ([] if _NUMBERED.fullmatch(job) else earlier)
        if not earlier:
            return
        # Only chips with accumulator registers print step 3, so step 4 follows either 2 or 3.
        reached = min(max(kernel.step for kernel in earlier), 2 if step == 4 else step)
        waiting = [kernel for kernel in earlier if kernel.step >= reached]
        self.guesses += len({kernel.symbol for kernel in waiting}) > 1
        # A job that is printing line after line goes on; jobs that take turns keep their order.
        running = [kernel for kernel in waiting if kernel.fed == self._now and kernel.run > 1]
        kernel = min(running or waiting, key=lambda kernel: kernel.fed)
        kernel.run = kernel.run + 1 if kernel.fed == self._now else 1
        kernel.fed = self._now = next(self._clock)
        kernel.step = step
        kernel.figures |= figures
        if step == kernel.last_step:
            self._close(kernel)

    def _close(self, kernel: _Open) -> None:
        self._open.remove(kernel)
        if kernel.target:
            self._record(kernel)
        else:
            self._unplaced.append(kernel)

    def _place(self, target: str) -> None:
        while self._unplaced:
            self._record(replace(self._unplaced.pop(), target=target))

    def _record(self, kernel: _Open) -> None:
        figures: dict[str, Any] = {"registers": None, "spills": 0, "scratch_bytes": None, "shared_bytes": None}
        figures |= kernel.figures
        record = Kernel(
            name=identify(kernel.symbol),
            op=None,
            target=kernel.target,
            **figures,
            location=None if kernel.place in ("", _PTXAS) else kernel.place,
            error=None if "spills" in kernel.figures else "the log is cut off before its spills",
        )
        key = (record.target, record.name)
        self._done[key] = worst(self._done[key], record) if key in self._done else record


def _job(prefix: str) -> str:
    """What a build tool puts before each line of one job."""
    return _TIME.sub("", prefix).strip()
