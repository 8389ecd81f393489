"""The benchmark's cases, built in or from a file."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, TypeAdapter, model_validator

from tilewave.errors import InvalidValueError
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.attention.problem import MAX_HEAD_SIZE, MAX_TOKENS
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.recurrent.problem import RULES
from tilewave.ops.rope import Rope
from tilewave.ops.rope.cases import RopeCase
from tilewave.ops.sparse.cases import SparseCase
from tilewave.ops.top_keys.cases import TopKeysCase
from tilewave.tools import files
from tilewave.tools.schema import Strict, in_words

Timed = AttentionCase | ExpertCase | LinearCase | RopeCase | RecurrenceCase | SparseCase | TopKeysCase
Suite = dict[str, Timed]

_WEIGHT_FORMATS = ("q4_K", "q6_K", "q8_0", "iq4_xs", "iq3_s", "iq2_xxs")

MAX_BYTES = 2**22
MAX_SEQUENCES = 2**16


def built_in(device: torch.device) -> Suite:
    if device.type == "cuda":
        suite = read(Path(__file__).with_name("suite.json"))
        for format in ("q8_0", "q4_0", "f8_e4m3"):
            suite[f"b64-4k-{format}"] = replace(suite["b64-4k"], formats=(format, format))  # type: ignore[arg-type]
        for size, format in product((64, 256, 512, 576), ("", "q8_0")):
            suite[f"b32-4k-d{size}-{format or 'bf16'}"] = _decode(size, format)
        suite["rope-8k"] = RopeCase((8192, 40, 128), Rope(128), torch.bfloat16)
        for format, rows in product(_WEIGHT_FORMATS, (1, 4, 16, 64, 512, 2048)):
            suite[f"linear-{format}-{rows}"] = LinearCase(format, rows, 28672, 4096)
        for format, tokens in product(("q4_K", "mxfp4", "q8_0"), (1, 16, 64, 512, 2048)):
            suite[f"experts-{format}-{tokens}"] = ExpertCase(format, tokens, 128, 8, 1536, 2048)
        suite["experts-q4_K-512-skewed"] = ExpertCase("q4_K", 512, 128, 8, 1536, 2048, routing="skewed")
        for queries, context in product((1, 2048), (2**13, 2**17)):
            label, half = f"{queries}-on-{context >> 10}k", torch.bfloat16
            suite[f"sparse-{label}"] = SparseCase(queries, 2048, context, 24, 2, 256, dtype=half, has_gaps=False)
            suite[f"top_keys-{label}"] = TopKeysCase(((queries, context),), 512, 4, 4, 128, half)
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
        **{f"linear-q4_K-{rows}": LinearCase("q4_K", rows, 512, 512, torch.float32) for rows in (1, 64)},
        **{
            f"linear-{format}-{rows}-8bit": LinearCase(format, rows, 4096, 2048, torch.float32, rounds=True)
            for format, rows in product(("q4_K", "q8_0", "iq3_s"), (1, 64))
        },
        "experts-q4_K-16": ExpertCase("q4_K", 16, 8, 2, 256, 512, torch.float32),
        "experts-q4_K-16-8bit": ExpertCase("q4_K", 16, 32, 4, 1024, 1024, torch.float32, rounds=True),
        "rope-512": RopeCase((512, 40, 128), Rope(128)),
        **{f"{rule}-b8": RecurrenceCase(rule, (8, 1, 8, 64)) for rule in RULES},
    }


def _decode(size: int, format: str) -> AttentionCase:
    heads: dict[str, Any] = {"heads": 32, "kv_heads": 8}
    if size == 576:
        heads = {"heads": 16, "kv_heads": 1, "value_size": 512, "latent": True}
    lengths, formats = ((1, 4096),) * 32, (format, format)
    return AttentionCase(
        "paged", lengths, size=size, dtype=torch.bfloat16, formats=formats, spare_pages=0, poisoned=False, **heads
    )


_Run = Annotated[list[Annotated[int, Field(ge=1, le=MAX_TOKENS)]], Field(min_length=3, max_length=3)]
_HeadSize = Annotated[int, Field(ge=8, le=MAX_HEAD_SIZE)]


class _Written(Strict):
    name: str | int | float
    kind: Literal["dense", "paged", "latent"]
    seqs: list[_Run] = Field(min_length=1)  # count, queries and keys
    q_heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: _HeadSize
    head_dim_v: _HeadSize | None = None

    @model_validator(mode="after")
    def _is_attention(self) -> Self:
        if self.q_heads % self.kv_heads:
            raise ValueError("q_heads must be a multiple of kv_heads")
        if sum(count for count, _, _ in self.seqs) > MAX_SEQUENCES:
            raise ValueError(f"seqs may list at most {MAX_SEQUENCES} sequences")
        if any(keys < queries for _, queries, keys in self.seqs):
            raise ValueError("seqs must list [count, queries, keys], with no fewer keys than queries")
        if self.kind == "dense" and len({(queries, keys) for _, queries, keys in self.seqs}) > 1:
            raise ValueError("the seqs of a dense case must all have one shape")
        return self

    def case(self) -> AttentionCase:
        return AttentionCase(
            "dense" if self.kind == "dense" else "paged",
            tuple(pair for count, queries, keys in self.seqs for pair in [(queries, keys)] * count),
            heads=self.q_heads,
            kv_heads=self.kv_heads,
            size=self.head_dim,
            value_size=self.head_dim_v or self.head_dim,
            dtype=torch.bfloat16,
            latent=self.kind == "latent",
            spare_pages=0,
            poisoned=False,
        )


def read(path: Path) -> Suite:
    text = files.read_exactly(path, MAX_BYTES)
    try:
        records: list[Any] = TypeAdapter(Annotated[list[Any], Field(min_length=1)]).validate_json(text)
    except ValueError as error:
        raise InvalidValueError(f"the suite {path} cannot be read: {in_words(error)}") from None
    suite: Suite = {}
    for number, record in enumerate(records, 1):
        try:
            written = _Written.model_validate(record)
            if str(written.name) in suite:
                raise ValueError(f"its name {written.name!r} is taken")
        except ValueError as error:
            raise InvalidValueError(f"case {number} of {path}: {in_words(error)}") from None
        suite[str(written.name)] = written.case()
    return suite
