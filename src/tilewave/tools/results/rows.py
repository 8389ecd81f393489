"""Turns a row of llama-bench, in any of its formats and ages, or a report of bench-ops, into measurements."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

from tilewave.errors import InvalidValueError
from tilewave.tools.results.names import (
    COLUMNS,
    DEFAULTS,
    FIELDS,
    FORMAT_VERSION,
    NEWER_COLUMNS,
    NEWER_DEFAULTS,
    test_name,
)
from tilewave.tools.results.record import Measurement

_FACTS = {"backends": "backend", "gpu_info": "GPU", "cpu_info": "CPU", "tilewave_backend": "attention"}
_FACTS |= {"torch_version": "torch", "triton_version": "triton", "dtype": "dtype"}
_SETTINGS = {field: field for field in FIELDS[FIELDS.index("n_batch") : FIELDS.index("n_prompt")]}
_SETTINGS |= {field: column for column, field in (COLUMNS | NEWER_COLUMNS).items()}
_NOT_SETTINGS = {*FIELDS, *_FACTS, "samples_ns", "samples_ts", "", "format_version"}
_OLD_BACKENDS = {
    "cuda": "CUDA",
    "vulkan": "Vulkan",
    "metal": "Metal",
    "sycl": "SYCL",
    "opencl": "OpenCL",
    "blas": "BLAS",
}
_TEST = re.compile(r"(?:pp ?(\d{1,9}))?\+?(?:tg ?(\d{1,9}))?(?: ?@ ?d(\d{1,9}))?")
_BESIDE = re.compile(r"±|\+/?-|Â±|┬▒|\ufffd+|\?")  # the sign, and what consoles make of it


def number(name: str, value: Any, grouped: bool = False) -> float:
    """A decimal comma is read as a point. In a count, which is `grouped`, commas and points only part thousands."""
    text = re.sub(r"[\s']", "", str(value))
    if grouped and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        text = re.sub("[.,]", "", text)
    elif "," in text and "." in text:
        text = text.replace(min(",.", key=text.index), "")
    elif re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise InvalidValueError(f"{name} is {text}, whose comma may mark decimals or thousands; use a decimal point")
    if isinstance(value, bool) or not re.fullmatch(r"\d{1,30}([.,]\d{0,30})?([eE][-+]?\d{1,2})?", text):
        raise InvalidValueError(f"{name} is {value!r:.40}; it must be a number")
    return float(text.replace(",", "."))


def _text(value: Any) -> str:
    text = "" if value is None else str(value).strip()
    return {"true": "1", "false": "0"}.get(text.lower(), re.sub(r"^(-?\d+)[.,]0+$", r"\1", text))


_DEFAULTS = {_SETTINGS[field]: _text(value) for field, value in DEFAULTS.items()}


def _settings(given: Mapping[str, Any]) -> dict[str, str]:
    """By their columns' names, with the defaults of those that are left out."""
    settings = {column: _text(value) for column, value in given.items() if column}
    if "fa" in settings:
        settings["fa"] = {"-1": "auto", "on": "1", "off": "0"}.get(settings["fa"], settings["fa"])
    return with_defaults(settings, is_newer=bool(settings.keys() & NEWER_COLUMNS))


def with_defaults(settings: dict[str, str], is_newer: bool) -> dict[str, str]:
    older = {column: value for column, value in _DEFAULTS.items() if not (is_newer and column == "mmap")}
    return older | (NEWER_DEFAULTS if is_newer else {}) | settings


def _size_key(size: str, parameters: str) -> str:
    """Programs name a model differently, but agree on these."""
    return f"{size} {parameters}".replace(",", ".").replace(" ", "")


def from_fields(row: Mapping[str, Any]) -> Measurement:
    """A row of csv, json or jsonl."""
    if missing := [name for name in ("n_prompt", "n_gen", "avg_ts") if _text(row.get(name)) == ""]:
        raise InvalidValueError(f"a result lacks {missing[0]}")
    if _text(row.get("format_version")) not in ("", str(FORMAT_VERSION)):
        raise InvalidValueError(f"a result has format version {row['format_version']!r:.20}; upgrade tilewave")
    counts = ("n_prompt", "n_gen", "n_depth", "model_size", "model_n_params")
    sizes = {name: int(number(name, row.get(name) or 0, grouped=True)) for name in counts}
    file = PureWindowsPath(_text(row.get("model_filename"))).name
    facts = {label: _text(row.get(name)) for name, label in _FACTS.items()}
    facts["backend"] = facts["backend"] or ",".join(v for k, v in _OLD_BACKENDS.items() if _text(row.get(k)) == "1")
    if commit := _text(row.get("build_commit")):
        facts["build"] = f"{commit} ({_text(row.get('build_number'))})"
    # tilewave's own further fields are results.
    others = () if row.get("format_version") else row.keys() - _NOT_SETTINGS - _SETTINGS.keys() - _OLD_BACKENDS.keys()
    unknown = {name: row[name] for name in sorted(others)}
    keys = {
        file,
        _size_key(*sizes_in_words(sizes["model_size"], sizes["model_n_params"])) if sizes["model_size"] else "",
    }
    return Measurement(
        model=_text(row.get("model_type")) or file,
        test=test_name(sizes),
        mean=number("avg_ts", row["avg_ts"]),
        deviation=number("stddev_ts", row.get("stddev_ts") or 0) or None,
        time=_text(row.get("test_time"))[:40],
        model_keys=frozenset(keys - {""}),
        settings=_settings({column: row[name] for name, column in _SETTINGS.items() if name in row} | unknown),
        facts=facts,
    )


def sizes_in_words(size: int, parameters: int) -> tuple[str, str]:
    """As llama-bench's table has them."""
    return (
        f"{size / 2**20:.2f} MiB" if size < 2**30 else f"{size / 2**30:.2f} GiB",
        f"{parameters / 1e6:.2f} M" if parameters < 10**9 else f"{parameters / 1e9:.2f} B",
    )


def from_table(row: Mapping[str, str]) -> Measurement:
    """A row of the Markdown table, which leaves out the settings that have their default."""
    cells = dict(row)
    found, (mean, *deviation) = _TEST.fullmatch(test := cells.pop("test")), _BESIDE.split(cells.pop("t/s"), 1)
    if not found or not (found[1] or found[2]):
        raise InvalidValueError(f"the test is {test!r:.40}; it must be like pp512, tg128 or tg128 @ d4096")
    sizes = dict(zip(("n_prompt", "n_gen", "n_depth"), (int(count or 0) for count in found.groups()), strict=True))
    key, spread = _size_key(cells.pop("size", ""), cells.pop("params", "")), deviation and number("t/s", deviation[0])
    return Measurement(
        model=cells.pop("model", ""),
        test=test_name(sizes),
        mean=number("t/s", mean),
        deviation=spread or None,  # one repetition is printed as ± 0.00
        model_keys=frozenset({key} - {""}),
        facts={"backend": cells.pop("backend", "")},
        settings=_settings(cells),
    )


def from_batched(row: Mapping[str, Any]) -> Iterator[Measurement]:
    """A row of llama-batched-bench, as its table or its jsonl has it. Neither names the model."""
    prompt, generated, sequences = (
        int(number(name, row.get(name, row.get(column)), grouped=True))
        for name, column in (("pp", "pp"), ("tg", "tg"), ("pl", "b"))
    )
    settings = {column: _text(row[name]) for name, column in _SETTINGS.items() if name in row}
    tests = {"pp": f"pp{prompt} x{sequences}", "tg": f"tg{generated} x{sequences} @ d{prompt}"}
    for phase, test in tests.items():
        if prompt if phase == "pp" else generated:
            speed = number(f"the speed of {test}", row.get(f"speed_{phase}", row.get(f"s_{phase} t/s")))
            yield Measurement("", test, speed, settings=settings, is_batched=True)


def from_operations(report: Mapping[str, Any], notes: list[str]) -> Iterator[Measurement]:
    """What `bench-ops` printed. tilewave's back ends are one implementation, so that they compare with each other."""
    if report.get("version", 1) != 1:
        raise InvalidValueError(f"the bench-ops results have version {report['version']!r:.20}; upgrade tilewave")
    if not isinstance(results := report.get("results"), list) or not all(isinstance(one, dict) for one in results):
        raise InvalidValueError("the bench-ops results must be a list of objects")
    for result in results:
        case, name = _text(result.get("case")), _text(result.get("implementation"))
        if not (us := result.get("us")) or not (us := number("us", us)):
            notes.append(f"{case} was not timed for {name}: {json.dumps(result.get('failure'), ensure_ascii=False)}")
            continue
        facts = {key: _text(report.get(key)) for key in ("device", "tilewave", "torch", "triton")}
        model = "tilewave" if name.startswith("tilewave") else name
        yield Measurement(model, case, 1e6 / us, unit="µs", facts=facts, settings={"implementation": name})
