"""Finds the runs in a file: results in any format, among whatever else a terminal or a chat message holds."""

import csv
import html
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewave.errors import InvalidValueError
from tilewave.tools import files
from tilewave.tools.results import rows
from tilewave.tools.results.names import LAST_OLDER_BUILD
from tilewave.tools.results.record import MAX_TEXT, Measurement, Run

MAX_CHARACTERS = 2**25
MAX_MEASUREMENTS = 20_000

_QUOTING = re.compile(r"^(?:\s*>(?= *(?:[>|{\[\"$]|$)| ))+|^\d{4}-\d\d-\d\dT[\d:.]+Z ")
_PROGRAM = re.compile(r"llama-(?:batched-bench|bench|cli|completion)\b|tilewave bench\b")
_PROMPT = re.compile(r"^(?:[^$#%>]{0,200}[$#%>❯] |PS [^>]{0,200}>|[A-Z]:\\[^>]{0,200}>)\s*")  # noqa: RUF001
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)")
_BUILD = re.compile(r"build: +(\S+ \(\d+\))")
_DEVICE = re.compile(r"Device 0: ([^,]+)")
_PERF = re.compile(
    r"(?:llama_perf_context_print|llama_print_timings|common_perf_print): +"
    r"(prompt )?eval time = *([\d.,]+) ms / *(\d{1,9}) "
)
_OPERATIONS_HOST = re.compile(r"device (.*), tilewave (\S+), torch ([^,]+)(?:, triton (\S+))?")
_OTHER_BRACES = re.compile(r"\s*['{%#]")  # as in a Python dict or a chat template that a log has printed
_RULE = re.compile(r"\|(?: *:?-+:? *\|)+")
_JSON_START = re.compile(r"[\s,\[]*\{")


def read(path: Path, notes: list[str]) -> list[Run]:
    """What cannot be used, though the rest can, is added to `notes`."""
    earlier = len(notes)
    runs = parse(files.read(path, MAX_CHARACTERS), str(path), notes)
    if not runs and notes[earlier:]:
        raise InvalidValueError(f"no results are left in {notes[earlier]}")
    if not runs:
        raise InvalidValueError(
            f"{path} holds no results; it needs the output of tilewave bench, bench-ops, llama-bench or "
            "llama-batched-bench, or llama_perf_context_print lines"
        )
    return runs


def parse(text: str, name: str, notes: list[str]) -> list[Run]:
    reader = _Reader([_QUOTING.sub("", line).strip() for line in text.split("\n")], name)
    try:
        reader.read()
    except (InvalidValueError, csv.Error, RecursionError) as error:
        raise InvalidValueError(f"{name}, line {reader.at}: {error}") from None
    notes += (f"{name}: {note}" for note in reader.notes)
    return [run for run in reader.runs if run.measurements]


class _Reader:
    def __init__(self, lines: list[str], name: str) -> None:
        self._lines, self._name, self.at = lines, name, 0
        self.runs = [Run([], {"file": name})]
        self.notes: list[str] = []
        self._seen: set[Any] = set()
        self._count = 0
        self._header: list[str] = []  # of the table or csv that is being read
        self._delimiter = ""
        self._in_table: list[tuple[Measurement, list[str]]] = []  # rows whose build is not yet known, with their header

    def read(self) -> None:
        while self.at < len(self._lines):
            line, self.at = self._lines[self.at], self.at + 1
            if _JSON_START.match(line):
                self._read_json(line)
            elif not self._read_row(line) and len(line) < 4096:
                self._read_remark(line)

    def _begin(self, keep: tuple[str, ...] = ("file",)) -> dict[str, str]:
        """The facts of a run with no measurements yet."""
        if self.runs[-1].measurements:
            self.runs.append(Run([], {key: value for key, value in self.runs[-1].facts.items() if key in keep}))
            self._seen = set()
        return self.runs[-1].facts

    @property
    def _has_only_batched(self) -> bool:
        earlier = self.runs[-1].measurements
        return bool(earlier) and earlier[-1].is_batched and not earlier[-1].model

    def _end_table(self, build: str = "") -> None:
        """A table leaves out a setting that has its default, which depends on the build that is named after it."""
        if (number := re.search(r"\((\d{1,9})\)", build)) and int(number[1]) > LAST_OLDER_BUILD:
            for one, header in self._in_table:
                given = {column: value for column, value in one.settings.items() if column in header}
                one.settings = rows.with_defaults(given, is_newer=True)
        self._header, self._in_table = [], []

    def _add(self, measurement: Measurement) -> None:
        """A test that comes again, or from another build, starts another run."""
        if (count := self._count + 1) > MAX_MEASUREMENTS:
            raise InvalidValueError(f"the file has more than the limit of {MAX_MEASUREMENTS} results")
        key = (measurement.model, measurement.model_keys, measurement.test, *sorted(measurement.settings.items()))
        earlier = self.runs[-1].measurements
        is_other_build = earlier and earlier[-1].facts.get("build") != measurement.facts.get("build")
        if key in self._seen or (is_other_build and not self._has_only_batched):
            self._begin()
        self._count = count
        if measurement.model and self._has_only_batched:  # as in llama.cpp's reports, this table's model is theirs
            for one in self.runs[-1].measurements:
                one.model, one.model_keys = measurement.model, measurement.model_keys
        self._seen.add(key)
        self.runs[-1].measurements.append(measurement)

    def _read_remark(self, line: str) -> None:
        if found := _PERF.search(line):
            milliseconds, tokens = float(rows.number("the time", found[2].replace(",", "."))), int(found[3])
            if milliseconds:
                self._add(Measurement("", "prompt" if found[1] else "generation", 1000 * tokens / milliseconds))
        elif found := _BUILD.match(line):
            # llama-bench names its build after the table, and the other programs before their output.
            self._end_table(found[1])
            last = self.runs[-1].measurements[-1:]
            is_after = last and last[0].settings and "build" not in self.runs[-1].facts
            (self.runs[-1].facts if is_after else self._begin())["build"] = found[1][:MAX_TEXT]
        elif found := _DEVICE.match(line):
            self._begin()["GPU"] = found[1][:MAX_TEXT]
        elif found := _OPERATIONS_HOST.fullmatch(line):
            self._begin().update(zip(("device", "tilewave", "torch", "triton"), found.groups(""), strict=True))
        elif _PROGRAM.search(line) and (facts := _command(line)):
            self._end_table()
            self._begin().update(facts)
        elif re.match(r"#+ \S", line):
            self._begin()["title"] = line.lstrip("# ")[:MAX_TEXT]

    def _read_row(self, line: str) -> bool:
        for delimiter in "|,;\t" if re.search("t/s|avg_ts|TFLOP/s", line, re.IGNORECASE) else "":
            header = [cell.lower() for cell in _cells(line, delimiter)]
            if (
                {"test", "t/s"} <= set(header)
                or {"avg_ts", "n_gen"} <= set(header)
                or {"of ceiling", "s_tg t/s"} & set(header)
            ):
                if not (self._has_only_batched and "test" in header):
                    self._begin()
                self._end_table()
                self._header, self._delimiter = header, delimiter
                return True
        if not self._header or (line.count(self._delimiter) < 2 and not line.startswith(('"', "|"))):
            return False
        cells = _cells(line, self._delimiter)
        if not "".join(cells).strip("-: "):
            return True
        if self._delimiter == "|" and not line.startswith("|") and not re.match(r"\d|$", cells[-1]):
            return False  # a line of a log, which has bars of its own
        if self.at < len(self._lines) and _RULE.fullmatch(self._lines[self.at]):  # the head of another table
            self._header = []
            return False
        while len(cells) > len(self._header) and not cells[-1]:
            cells.pop()
        row = dict(zip(self._header, cells, strict=False))
        whole = line.endswith("|") or not line.startswith("|") if self._delimiter == "|" else line.count('"') % 2 == 0
        if len(cells) != len(self._header) or not whole:
            if line.startswith(('"', "|")) or len(cells) > len(self._header) // 2:
                self.notes.append(f"line {self.at} is cut off or has the wrong number of cells, and was left out")
                return True
            return False
        if row.get("model_filename") == row.get("model_type") == "":  # such as a spreadsheet's totals
            self.notes.append(f"line {self.at} names no model, and was left out")
        elif "of ceiling" in row:
            result = {**row, "us": row.get("µs"), "failure": row.get("not timed")}
            for measurement in rows.from_operations({"results": [result]}, self.notes):
                self._add(measurement)
        elif "s_tg t/s" in row:
            for measurement in rows.from_batched(row):
                self._add(measurement)
        elif "avg_ts" in row:
            self._add(rows.from_fields(row))
        else:
            self._add(measurement := rows.from_table(row))
            self._in_table.append((measurement, self._header))
        return True

    def _read_json(self, line: str) -> None:
        """Objects are read one by one, so a list that was cut off gives those that are whole."""
        first, text = self.at, line
        if line.endswith("{"):  # an indented object: it ends where its braces balance
            parts, depth = [line], _depth(line)
            while depth > 0 and self.at < len(self._lines):
                part = self._lines[self.at]
                if part and part[0] not in '"{}[],0123456789':  # a log line that came between
                    if _command(part):
                        break
                    part = ""
                parts.append(part)
                self.at, depth = self.at + 1, depth + _depth(part)
            text = "\n".join(parts)
        position, decoder = 0, json.JSONDecoder()
        while start := _JSON_START.match(text, position):
            try:
                value, position = decoder.raw_decode(text, start.end() - 1)
            except ValueError:
                if _OTHER_BRACES.match(text, start.end()):
                    return
                self.notes.append(f"the result that starts on line {first} is cut off or damaged, and was left out")
                return
            if value.get("format") == "tilewave-bench-ops":
                self._begin()
                for measurement in rows.from_operations(value, self.notes):
                    self._add(measurement)
            elif "speed_tg" in value:
                for measurement in rows.from_batched(value):
                    self._add(measurement)
            elif "n_prompt" in value or "avg_ts" in value:
                self._add(rows.from_fields(value))


def _depth(line: str) -> int:
    bare = re.sub(r'"(?:[^"\\]|\\.)*"?', "", line)
    return bare.count("{") - bare.count("}")


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter != "|":
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    cells = re.split(r"(?<!\\)\|", line.removeprefix("|").removesuffix("|"))
    return [html.unescape(cell.replace("\\|", "|")).strip(" *`") for cell in cells]


def _command(line: str) -> dict[str, str]:
    """The environment, the program and the flags of a command line, or nothing if the line is prose."""
    try:
        words = list(_words(_PROMPT.sub("", line, 1)))
    except ValueError:
        return {}
    facts = {}
    while words and (words[0] in ("env", "sudo", "time", "&") or _ASSIGNMENT.fullmatch(words[0])):
        if found := _ASSIGNMENT.fullmatch(words.pop(0)):
            facts[f"${found[1]}"] = found[2]
    if not words or not _PROGRAM.search(" ".join(words[:2]) if words[0].endswith("tilewave") else words[0]):
        return {}
    return {
        key[:MAX_TEXT]: value[:MAX_TEXT]
        for key, value in {**facts, "program": words[0], "flags": " ".join(words[1:])}.items()
    }


def _words(line: str) -> Iterator[str]:
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.escape = True, ""  # a backslash belongs to a Windows path
    return iter(words)
