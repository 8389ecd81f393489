"""`tilewave bench`."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import StrEnum
from itertools import product
from typing import Annotated, Any

from typer import Option

from tilewave.cli import flags
from tilewave.cli.lists import MAX_TESTS, Lists, items_of, numbers_of
from tilewave.cli.output import note, plain, table
from tilewave.errors import InvalidValueError
from tilewave.tools.results.names import COLUMNS, DEFAULTS, FIELDS, test_name
from tilewave.tools.results.rows import sizes_in_words

Row = dict[str, Any]


class Output(StrEnum):
    md = "md"
    csv = "csv"
    json = "json"
    jsonl = "jsonl"


def command(
    where: flags.DeviceFlags,
    models: Annotated[list[str], Option(*flags.MODEL, help="As for run, or random:llama-2-7b:Q4_K_M.")],
    prompts: Annotated[Lists, Option("-p", "--n-prompt", help="Prompt tokens; 512.")] = None,
    generated: Annotated[Lists, Option("-n", "--n-gen", help="Generated tokens; 128.")] = None,
    both: Annotated[Lists, Option("-pg", help="A prompt and then generation, as PP,TG.")] = None,
    depths: Annotated[Lists, Option("-d", "--n-depth", help="Tokens already in the KV cache; 0.")] = None,
    batches: Annotated[Lists, Option("-b", "--batch-size", help="The smaller of -b and -ub is one step; 2048.")] = None,
    ubatches: Annotated[Lists, Option("-ub", "--ubatch-size", help="512.")] = None,
    k_types: Annotated[Lists, Option("-ctk", "--cache-type-k", help="f16.")] = None,
    v_types: Annotated[Lists, Option("-ctv", "--cache-type-v", help="f16.")] = None,
    flash: Annotated[Lists, Option("-fa", "--flash-attn", help="0 times plain attention; 1.")] = None,
    threads: Annotated[Lists, Option("-t", "--threads")] = None,
    mmaps: Annotated[
        Lists, Option("-lm", "--load-mode", "-mmp", "--mmap", help="mmap or 1, but none or 0 on ROCm.")
    ] = None,
    imposed: Annotated[
        float | None, Option("--spec-synth-len", help="Draft, and impose this mean of tokens a step.")
    ] = None,
    draft_tokens: flags.DraftTokens = None,
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1)] = 5,
    no_warmup: Annotated[bool, Option("--no-warmup")] = False,
    output: Annotated[Output, Option("-o", "--output")] = Output.md,
) -> None:
    """Time prompts and generation, as llama-bench does. Lists such as 0,1 and ranges such as 128-512*2 sweep."""
    sizes = [(count, 0) for count in numbers_of("-p", prompts, 512) if count]
    sizes += [(0, count) for count in numbers_of("-n", generated, 128) if count] + [_pair(text) for text in both or []]
    axes: list[list[Any]] = [numbers_of("-b", batches, 2048, least=1), numbers_of("-ub", ubatches, 512, least=1)]
    if (draft_tokens and imposed is None) or (both and imposed is not None):
        raise InvalidValueError("--spec-draft-n-max needs --spec-synth-len, and that cannot go with -pg")
    options = where.options(draft_tokens=draft_tokens)
    import torch

    from tilewave.layers.cache import cache_format, float_type
    from tilewave.tools.bench import Bench, Test

    axes.append(numbers_of("-t", threads, torch.get_num_threads(), least=1))
    for flag, given in (("-ctk", k_types), ("-ctv", v_types)):
        axes.append([cache_format(flag, name).name for name in items_of(given) or ["f16"]])
    axes += [_switches("-fa", flash, True, ("off", "on")), numbers_of("-d", depths, 0), sizes]
    if not 0 < (count := torch.Size(map(len, axes)).numel()) <= MAX_TESTS:
        raise InvalidValueError(f"the flags give {count} tests; there must be from 1 to {MAX_TESTS}")
    tests = [Test(*settings, *size, depth) for *settings, depth, size in product(*axes)]  # type: ignore[call-arg]
    for test in tests:
        float_type(test.formats)

    def rows() -> Iterator[Row]:
        for name, mmap in product(items_of(models), _switches("-lm", mmaps, not torch.version.hip, ("none", "mmap"))):
            bench = Bench(name, replace(options, mmap=mmap), tests, imposed)
            if bench.placement:
                note(bench.placement)
            for number, test in enumerate(tests, 1):
                note(f"{name}: {test_name(vars(test))} ({number}/{len(tests)})")
                row = bench.run(test, repetitions, not no_warmup)
                yield {field: row[field] for field in FIELDS} | row
            del bench

    {"md": _print_markdown, "csv": _print_csv, "json": _print_json, "jsonl": _print_jsonl}[output](rows())


def _pair(text: str) -> tuple[int, int]:
    if len(numbers := numbers_of("-pg", [text], 0, least=1)) != 2:
        raise InvalidValueError(f"-pg is {text!r}; it must be two counts, as in 512,128")
    return numbers[0], numbers[1]


def _switches(flag: str, given: Lists, default: bool, words: tuple[str, str]) -> list[bool]:
    meanings = {"0": False, "off": False, "1": True, "on": True, words[0]: False, words[1]: True, "auto": default}
    if wrong := [item for item in items_of(given) if item not in meanings]:
        raise InvalidValueError(f"{flag} is {wrong[0]!r}; it must be 0 or 1, {' or '.join(words)}, or auto")
    return [meanings[item] for item in items_of(given)] or [default]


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
    usual = DEFAULTS | {
        "n_gpu_layers": 0,
        "n_cpu_moe": 0,
        "tensor_split": "0.00",
        "n_threads": None if on_cpu else first["n_threads"],
    }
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
