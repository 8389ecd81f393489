"""`tilewave bench-batched`."""

import json
from enum import StrEnum
from itertools import product
from typing import Annotated

from typer import Option

from tilewave.cli import flags
from tilewave.cli.lists import MAX_TESTS, Lists, numbers_of
from tilewave.errors import InvalidValueError

MAX_SEQUENCES = 1024

# Each column's heading, field, width and decimals, as llama-batched-bench prints them.
_COLUMNS = (
    *(("PP", "pp", 5, 0), ("TG", "tg", 6, 0), ("B", "pl", 4, 0), ("N_KV", "n_kv", 6, 0)),
    *(("T_PP s", "t_pp", 8, 3), ("S_PP t/s", "speed_pp", 8, 2), ("T_TG s", "t_tg", 8, 3)),
    *(("S_TG t/s", "speed_tg", 8, 2), ("T s", "t", 8, 3), ("S t/s", "speed", 8, 2)),
)


class Output(StrEnum):
    md = "md"
    jsonl = "jsonl"


def command(
    where: flags.DeviceFlags,
    model: Annotated[str, Option(*flags.MODEL, help="As for run, or random:llama-3-8b:Q4_K_M.")],
    prompts: Annotated[Lists, Option("-npp", help="Prompt tokens of each sequence; 512.")] = None,
    generated: Annotated[Lists, Option("-ntg", help="Generated tokens of each sequence; 128.")] = None,
    sequences: Annotated[Lists, Option("-npl", help="Sequences at once; 1.")] = None,
    batch: Annotated[int, Option("-b", "--batch-size", min=1, help="The smaller of -b and -ub is one step.")] = 2048,
    ubatch: Annotated[int, Option("-ub", "--ubatch-size", min=1)] = 512,
    k_type: Annotated[str, Option("-ctk", "--cache-type-k")] = "f16",
    v_type: Annotated[str, Option("-ctv", "--cache-type-v")] = "f16",
    threads: flags.Threads = None,
    _flash: flags.Flash = flags.FlashAttention.on,
    output: Annotated[Output, Option("--output-format")] = Output.md,
) -> None:
    """Time several sequences at once, as llama-batched-bench does. Lists such as 1,2,4 sweep."""
    axes = (
        numbers_of("-npp", prompts, 512, least=1),
        numbers_of("-ntg", generated, 128),
        numbers_of("-npl", sequences, 1, least=1),
    )
    if (count := len(axes[0]) * len(axes[1]) * len(axes[2])) > MAX_TESTS:
        raise InvalidValueError(f"the flags give {count} tests; there must be at most {MAX_TESTS}")
    if max(axes[2]) > MAX_SEQUENCES:
        raise InvalidValueError(f"-npl is {max(axes[2])}; it must be at most {MAX_SEQUENCES}")
    options = where.options(threads, k_format=k_type, v_format=v_type, step_tokens=min(batch, ubatch))
    from tilewave.tools.bench_batched import Test, measure

    for number, row in enumerate(measure(model, [Test(*sizes) for sizes in product(*axes)], options)):
        if output == Output.jsonl:
            print(json.dumps(row), flush=True)
            continue
        if number == 0:
            print("|" + "".join(f" {heading:>{width}} |" for heading, _, width, _ in _COLUMNS))
            print("|" + "".join("-" * (width + 2) + "|" for _, _, width, _ in _COLUMNS))
        cells = (f" {row[field]:{width}.{decimals}f} |" for _, field, width, decimals in _COLUMNS)
        print("|" + "".join(cells), flush=True)
