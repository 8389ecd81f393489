"""`tilewave bench`."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import product
from typing import Annotated, Any

from typer import Option

from tilewave.cli.output import note, plain, table
from tilewave.errors import InvalidValueError
from tilewave.tools.results.names import COLUMNS, DEFAULTS, FIELDS, test_name
from tilewave.tools.results.rows import sizes_in_words

MAX_TESTS, MAX_NUMBER = 4096, 2**24

Lists = list[str] | None
Row = dict[str, Any]


class Output(StrEnum):
    md = "md"
    csv = "csv"
    json = "json"
    jsonl = "jsonl"


def command(
    models: Annotated[list[str], Option("-m", "--model", "-hf", help="As for run, or random:llama-2-7b:Q4_K_M.")],
    prompts: Annotated[Lists, Option("-p", "--n-prompt", help="Prompt tokens; 512.")] = None,
    generated: Annotated[Lists, Option("-n", "--n-gen", help="Generated tokens; 128.")] = None,
    both: Annotated[Lists, Option("-pg", help="A prompt and then generation, as PP,TG.")] = None,
    depths: Annotated[Lists, Option("-d", "--n-depth", help="Tokens already in the cache; 0.")] = None,
    batches: Annotated[Lists, Option("-b", "--batch-size", help="The smaller of -b and -ub is one pass; 2048.")] = None,
    ubatches: Annotated[Lists, Option("-ub", "--ubatch-size", help="512.")] = None,
    k_types: Annotated[Lists, Option("-ctk", "--cache-type-k", help="f16.")] = None,
    v_types: Annotated[Lists, Option("-ctv", "--cache-type-v", help="f16.")] = None,
    flash: Annotated[Lists, Option("-fa", "--flash-attn", help="0 times plain attention; 1.")] = None,
    threads: Annotated[Lists, Option("-t", "--threads")] = None,
    mmaps: Annotated[Lists, Option("-mmp", "--mmap", help="1, but 0 on ROCm.")] = None,
    layers: Annotated[int | None, Option("-ngl", "--n-gpu-layers", help="0 is the CPU; any other the GPU.")] = None,
    device: Annotated[str | None, Option("-dev", "--device", help="Such as cpu or cuda:1.")] = None,
    dtype: Annotated[str | None, Option("--dtype", help="float16, bfloat16 or float32.")] = None,
    backend: Annotated[str | None, Option("--backend", help="Force hopper, triton or torch.")] = None,
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1)] = 5,
    no_warmup: Annotated[bool, Option("--no-warmup")] = False,
    output: Annotated[Output, Option("-o", "--output")] = Output.md,
) -> None:
    """Time prompts and generation, as llama-bench does. Lists such as 0,1 and ranges such as 128-512*2 sweep."""
    sizes = [(count, 0) for count in _numbers("-p", prompts, 512) if count]
    sizes += [(0, count) for count in _numbers("-n", generated, 128) if count] + [_pair(text) for text in both or []]
    axes: list[list[Any]] = [_numbers("-b", batches, 2048, least=1), _numbers("-ub", ubatches, 512, least=1)]
    import torch

    from tilewave.models import kv
    from tilewave.runtime import arguments, dispatch
    from tilewave.tools.bench import Bench, Test

    axes.append(_numbers("-t", threads, torch.get_num_threads(), least=1))
    for flag, given in (("-ctk", k_types), ("-ctv", v_types)):
        axes.append([kv.cache_format(flag, name).name for name in _items(given) or ["f16"]])
    axes += [_switches("-fa", flash, True), _numbers("-d", depths, 0), sizes]
    if not 0 < (count := torch.Size(map(len, axes)).numel()) <= MAX_TESTS:
        raise InvalidValueError(f"the flags give {count} tests; there must be from 1 to {MAX_TESTS}")
    tests = [Test(*settings, *size, depth) for *settings, depth, size in product(*axes)]  # type: ignore[call-arg]
    for test in tests:
        kv.float_type([kv.cache_format("", test.type_k), kv.cache_format("", test.type_v)])
    dispatch.check_backend(backend)
    place = arguments.device("cpu" if layers == 0 else device)

    def rows() -> Iterator[Row]:
        for name, mmap in product(_items(models), _switches("--mmap", mmaps, not torch.version.hip)):
            bench = Bench(name, place, dtype, backend, mmap, tests[0])
            for number, test in enumerate(tests, 1):
                note(f"{name}: {test_name(vars(test))} ({number}/{len(tests)})")
                row = bench.run(test, repetitions, not no_warmup)
                yield {field: row[field] for field in FIELDS} | row
            del bench

    {"md": _print_markdown, "csv": _print_csv, "json": _print_json, "jsonl": _print_jsonl}[output](rows())


def _items(given: Lists) -> list[str]:
    return [item.strip() for text in given or [] for item in text.split(",")]


def _numbers(flag: str, given: Lists, default: int, least: int = 0) -> list[int]:
    numbers: list[int] = []
    for item in _items(given):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?:([+*])(\d{1,9}))?)?", item)
        number, last, step = (int(found[1]), int(found[2] or found[1]), int(found[4] or 1)) if found else (1, 0, 0)
        times, plus = (step, 0) if found and found[3] == "*" else (1, step)
        if not least <= number <= last <= MAX_NUMBER or number * times + plus <= number:
            raise InvalidValueError(f"{flag} is {item!r}; give numbers from {least} to {MAX_NUMBER}, or a rising range")
        while number <= last and len(numbers) <= MAX_TESTS:
            numbers.append(number)
            number = number * times + plus
    return numbers or [default]


def _pair(text: str) -> tuple[int, int]:
    if len(numbers := _numbers("-pg", [text], 0, least=1)) != 2:
        raise InvalidValueError(f"-pg is {text!r}; it must be two counts, as in 512,128")
    return numbers[0], numbers[1]


def _switches(flag: str, given: Lists, default: bool) -> list[bool]:
    meanings = {"0": False, "off": False, "1": True, "on": True, "auto": default}
    if wrong := [item for item in _items(given) if item not in meanings]:
        raise InvalidValueError(f"{flag} is {wrong[0]!r}; it must be 0 or 1")
    return [meanings[item] for item in _items(given)] or [default]


def _print_markdown(rows: Iterable[Row]) -> None:
    done: list[Row] = []
    try:
        done.extend(rows)
    finally:  # what was measured before a failure or Ctrl-C is still shown
        if done:
            print(_markdown(done))


def _markdown(rows: list[Row]) -> str:
    """As llama-bench: a setting gets a column if it varies, or is not llama-bench's default."""
    first, on_cpu = rows[0], not rows[0]["n_gpu_layers"]
    usual = DEFAULTS | {"n_gpu_layers": 0, "n_threads": None if on_cpu else first["n_threads"]}
    shown = {column: f for column, f in COLUMNS.items() if f in usual and any(row[f] != usual[f] for row in rows)}

    def cells(row: Row) -> list[object]:
        return [
            row["model_type"],
            *sizes_in_words(row["model_size"], row["model_n_params"]),
            row["backends"],
            *(int(row[field]) if isinstance(row[field], bool) else row[field] for field in shown.values()),
            test_name(row),
            f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
        ]

    backends = "+".join(dict.fromkeys(row["tilewave_backend"] for row in rows))
    versions = f"torch {first['torch_version']}, triton {first['triton_version'] or 'absent'}"
    return (
        table(["model", "size", "params", "backend", *shown, "test", "t/s"], map(cells, rows))
        + f"\n\nbuild: {first['build_commit']} ({first['build_number']})\n"
        + plain(f"{versions}, {first['gpu_info'] or first['cpu_info']}, {backends} attention, {first['dtype']}")
    )


def _print_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for number, row in enumerate(rows):
        fields = {name: value for name, value in row.items() if not isinstance(value, list)}
        if number == 0:
            print(",".join(fields))
        writer.writerow(_cell(value) if isinstance(value, str) else value + 0 for value in fields.values())
        sys.stdout.flush()


def _cell(text: str) -> str:
    """Text that a spreadsheet will not take for a formula."""
    return ("'" if text.lstrip().startswith(("=", "+", "-", "@")) else "") + plain(text)


def _print_json(rows: Iterable[Row]) -> None:
    number = 0
    try:
        for number, row in enumerate(rows, 1):
            print("[" if number == 1 else ",", json.dumps(row, indent=2), sep="\n", end="", flush=True)
    finally:
        if number:
            print("\n]")


def _print_jsonl(rows: Iterable[Row]) -> None:
    for row in rows:
        print(json.dumps(row), flush=True)
