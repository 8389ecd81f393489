"""A sweep's plan: variants by models by depths, from TOML."""

import hashlib
import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tilewave.errors import InvalidValueError
from tilewave.tools import files

VERSION = 1
MAX_CHARACTERS, MAX_JOBS = 2**20, 20_000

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


def read(path: Path) -> Plan:
    try:
        plan = tomllib.loads(files.read(path, MAX_CHARACTERS))
        if (version := plan.pop("version", VERSION)) != VERSION:
            raise ValueError(f"its version is {version!r}, and this tilewave reads {VERSION}")
        timeout = plan.pop("timeout", 3600)
        if type(timeout) not in (int, float) or not 0 < timeout <= 10**6:
            raise ValueError(f"timeout is {timeout!r}; it must be a number of seconds, up to a million")
        return Plan(list(_jobs(plan)), timeout, path.resolve().parent)
    except InvalidValueError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"the plan {path} cannot be used: {error}") from None


def _list(table: dict[str, Any], key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    values = table.pop(key, default)
    words = {str: "strings", int: "numbers from 0", dict: f"[[{key}]] tables"}[kind]
    if not isinstance(values, list) or not (values or default == []) or any(type(v) is not kind for v in values):
        raise ValueError(f"{key} must be a list of {words}" + ", since no shell splits it" * (key == "command"))
    if (kind is int and min(values) < 0) or (kind is str and "\0" in "".join(values)):
        raise ValueError(f"{key} must be a list of {words}")
    return values


def _no_more(table: dict[str, Any], known: str) -> None:
    if table:
        raise ValueError(f"{next(iter(table))!r} is unknown; the keys there are {known}")


def _variant(table: dict[str, Any], shared: list[str]) -> tuple[str, list[str], dict[str, str]]:
    name, environment = table.pop("name", None), table.pop("env", {})
    if not isinstance(name, str) or not name:
        raise ValueError("each variant needs a name")
    command = [*_list(table, "command", str), *shared]
    _no_more(table, "name, command and env")
    if taken := [word for before, word in pairwise(command) if word in _OUR_FLAGS and "python" not in before]:
        raise ValueError(f"the command of {name!r} has {taken[0]}, which the sweep sets from models and depths")
    if not isinstance(environment, dict) or not all(
        re.fullmatch(r"\w+", key) and type(value) in (str, int) and "\0" not in str(value)
        for key, value in environment.items()
    ):
        raise ValueError(f'env of {name!r} must be a table such as {{ NAME = "1" }}')
    return name, command, {key: str(value) for key, value in environment.items()}


def _jobs(plan: dict[str, Any]) -> Iterator[Job]:
    """The variants take turns on each model and depth, and a different one starts each time."""
    models, depths = (list(dict.fromkeys(v)) for v in (_list(plan, "models", str), _list(plan, "depths", int, [0])))
    shared, rounds = _list(plan, "args", str, []), plan.pop("rounds", 1)
    variants = [_variant(table, shared) for table in _list(plan, "variants", dict)]
    _no_more(plan, "version, models, depths, args, rounds, timeout and variants")
    if len({name for name, _, _ in variants}) < len(variants):
        raise ValueError("two variants have the same name")
    if type(rounds) is not int or not 0 < rounds * len(models) * len(depths) * len(variants) <= MAX_JOBS:
        raise ValueError(f"rounds x models x depths x variants must be from 1 to {MAX_JOBS}")
    turns = ((n, model, depth) for n in range(rounds) for model in models for depth in depths)
    for turn, (round, model, depth) in enumerate(turns):
        for position in ((turn + offset) % len(variants) for offset in range(len(variants))):
            name, command, environment = variants[position]
            # Older builds of llama-bench have no -d.
            flags = ["-m", model, *(["-d", str(depth)] if depth else []), "-o", "jsonl"]
            yield Job(name, position, [*command, *flags], environment, model, depth, round)
