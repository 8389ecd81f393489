"""A sweep's plan: variants by models by depths, from TOML."""

import hashlib
import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from tilewave.errors import InvalidValueError
from tilewave.tools import files
from tilewave.tools.schema import Strict, in_words

VERSION = 1
MAX_BYTES, MAX_JOBS = 2**22, 20_000

_PASTED_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|\xa0""")  # one from a web page, outside a string
_OUR_FLAGS = ("-m", "--model", "-d", "--n-depth", "-o", "--output")


@dataclass(frozen=True)
class Job:
    """One command: one variant on one model at one depth."""

    variant: str
    position: int  # of the variant in the plan; the first is what others are compared with
    command: list[str]
    environment: dict[str, str]
    model: str
    depth: int
    round: int

    @property
    def file_name(self) -> str:
        """The same for the same work, wherever it stands in the plan."""
        work = json.dumps([self.variant, self.command, self.environment, self.round], sort_keys=True)
        words = re.sub(r"[^A-Za-z0-9_.]+", "-", f"{self.variant[:40]} {Path(self.model).stem[:60]} d{self.depth}")
        return f"{words.strip('-.')}-{hashlib.sha256(work.encode()).hexdigest()[:12]}.json"


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    timeout: float
    folder: Path  # where commands run, so that the plan's paths are relative to it


_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class _Variant(Strict):
    name: str = Field(min_length=1)
    command: list[_Text] = Field(min_length=1)
    env: dict[Annotated[str, Field(pattern=r"^\w+$")], _Text | int] = Field({})


class _Written(Strict):
    models: list[_Text] = Field(min_length=1)
    depths: list[NonNegativeInt] = Field([0], min_length=1)
    args: list[_Text] = Field([])
    rounds: PositiveInt = 1
    timeout: float = Field(3600, gt=0, le=10**6)
    variants: list[_Variant] = Field(min_length=1)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if len({variant.name for variant in self.variants}) < len(self.variants):
            raise ValueError("two variants have the same name")
        if self.rounds * len(set(self.models)) * len(set(self.depths)) * len(self.variants) > MAX_JOBS:
            raise ValueError(f"rounds x models x depths x variants must be from 1 to {MAX_JOBS}")
        for variant in self.variants:
            for before, word in pairwise(variant.command + self.args):
                if word in _OUR_FLAGS and "python" not in before:
                    raise ValueError(
                        f"the command of {variant.name!r} has {word}, which the sweep sets from models and depths"
                    )
        return self


def read(path: Path) -> Plan:
    text = files.read_text(path, MAX_BYTES)
    try:
        table = tomllib.loads(_PASTED_SPACE.sub(lambda found: found[1] or " ", text))
        if (version := table.pop("version", VERSION)) != VERSION:
            raise ValueError(f"its version is {version!r}, and this tilewave reads {VERSION}")
        plan = _Written.model_validate(table)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"the plan {path} cannot be used: {in_words(error)}") from None
    return Plan(list(_jobs(plan)), plan.timeout, path.resolve().parent)


def _jobs(plan: _Written) -> Iterator[Job]:
    """The variants take turns on each model and depth, and a different one starts each time."""
    variants = plan.variants
    turns = product(range(plan.rounds), dict.fromkeys(plan.models), dict.fromkeys(plan.depths))
    for turn, (round, model, depth) in enumerate(turns):
        for position in ((turn + offset) % len(variants) for offset in range(len(variants))):
            variant = variants[position]
            environment = {name: str(value) for name, value in variant.env.items()}
            # Older builds of llama-bench have no -d.
            flags = ["-m", model, *(["-d", str(depth)] if depth else []), "-o", "jsonl"]
            yield Job(variant.name, position, [*variant.command, *plan.args, *flags], environment, model, depth, round)
