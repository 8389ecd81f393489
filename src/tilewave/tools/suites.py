"""The benchmark's cases, built in or from a file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tilewave.errors import InvalidValueError, TilewaveError
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.attention.problem import MAX_HEAD_SIZE, MAX_TOKENS
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.recurrent.problem import RULES
from tilewave.ops.rope import Rope
from tilewave.ops.rope.cases import RopeCase
from tilewave.runtime.arguments import integer

Timed = AttentionCase | RopeCase | RecurrenceCase
Suite = dict[str, Timed]

MAX_BYTES = 2**22
MAX_SEQUENCES = 2**16


def built_in(device: torch.device) -> Suite:
    if device.type == "cuda":
        suite = read(Path(__file__).with_name("suite.json"))
        for format in ("q8_0", "q4_0", "f8_e4m3"):
            suite[f"b64-4k-{format}"] = replace(suite["b64-4k"], formats=(format, format))  # type: ignore[arg-type]
        suite["rope-8k"] = RopeCase((8192, 40, 128), Rope(128), torch.bfloat16)
        for rule in RULES:
            suite[f"{rule}-b64"] = RecurrenceCase(rule, (64, 1, 32, 128), torch.bfloat16)
            suite[f"{rule}-2k"] = RecurrenceCase(rule, (1, 2048, 32, 64), torch.bfloat16)
        return suite
    shape: dict[str, Any] = {"heads": 8, "kv_heads": 2, "dtype": torch.float32}
    return {
        "pp512": AttentionCase("dense", ((512, 512),), **shape),
        "2k-d128": AttentionCase("dense", ((2048, 2048),), size=128, **shape),
        "b8-1k": AttentionCase("paged", ((1, 1024),) * 8, **shape),
        "mixed": AttentionCase("paged", ((128, 1024), *((1, 512),) * 7), **shape),
        "rope-512": RopeCase((512, 40, 128), Rope(128)),
        **{f"{rule}-b8": RecurrenceCase(rule, (8, 1, 8, 64)) for rule in RULES},
    }


def read(path: Path) -> Suite:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES} bytes")
        records = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidValueError(f"the suite {path} cannot be read: {error}") from None
    if not isinstance(records, list) or not records:
        raise InvalidValueError(f"the suite {path} must be a JSON list of one or more cases")
    suite: Suite = {}
    for number, record in enumerate(records, 1):
        try:
            if str(record["name"]) in suite:
                raise ValueError(f"its name {record['name']!r} is taken")
            suite[str(record["name"])] = _case(record)
        except KeyError as error:
            raise InvalidValueError(f"case {number} of {path} lacks {error}") from None
        except (TilewaveError, TypeError, ValueError) as error:
            raise InvalidValueError(f"case {number} of {path}: {error}") from None
    return suite


def _case(record: dict[str, Any]) -> AttentionCase:
    if record["kind"] not in ("dense", "paged", "latent"):
        raise ValueError(f"kind is {record['kind']!r}; it must be dense, paged or latent")
    lengths: list[tuple[int, int]] = []
    for count, queries, keys in record["seqs"]:
        pair = integer("queries", queries, least=1), integer("keys", keys, least=queries, most=MAX_TOKENS)
        lengths += [pair] * integer("count", count, least=1, most=MAX_SEQUENCES - len(lengths))
    if not lengths or (record["kind"] == "dense" and len(set(lengths)) > 1):
        raise ValueError("seqs must list [count, queries, keys], and in a dense case all of one shape")
    return AttentionCase(
        "dense" if record["kind"] == "dense" else "paged",
        tuple(lengths),
        heads=integer("q_heads", record["q_heads"], least=1),
        kv_heads=integer("kv_heads", record["kv_heads"], least=1),
        size=integer("head_dim", record["head_dim"], least=8, most=MAX_HEAD_SIZE),
        value_size=integer("head_dim_v", record.get("head_dim_v", record["head_dim"]), least=8, most=MAX_HEAD_SIZE),
        dtype=torch.bfloat16,
        latent=record["kind"] == "latent",
        spare_pages=0,
        poisoned=False,
    )
