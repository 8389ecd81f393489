"""Tiles that `tilewave tune` found to beat the tables. A file holds those of one chip under one version of Triton.

A slot names one choice of tile, such as "decode d128/128 float16 q8_0 q8_0".
"""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from platformdirs import user_config_dir

from tilewave.errors import IgnoredWarning
from tilewave.runtime.context import setting
from tilewave.target import Target

FORMAT = {"format": "tilewave-tiles", "version": 1}
MAX_BYTES = 2**20
UNUSABLE = (OSError, ValueError, RecursionError)

_SIDES = [2**power for power in range(4, 10)]
# What each field of a tile may be.
CHOICES = {"rows": _SIDES, "keys": _SIDES, "columns": _SIDES, "step": _SIDES[1:], "values": _SIDES[1:]}
CHOICES |= {
    "chunk": [0, *_SIDES[1:4]],
    "warps": [1, 2, 4, 8, 16],
    "stages": [1, 2, 3, 4, 5],
    "resident": [1, 2, 3, 4, 6, 8],
}

Fields = Mapping[str, int]
T = TypeVar("T")


class Asked(NamedTuple):
    table: Fields
    chosen: Fields

    @property
    def is_tuned(self) -> bool:
        return self.table != self.chosen


_watchers: ContextVar[tuple[dict[str, Asked], ...]] = ContextVar("watchers", default=())
_on_trial: ContextVar[Mapping[str, Fields] | None] = ContextVar("on_trial", default=None)


def tuned(target: Target, slot: str, tile: T) -> T:
    """The slot's tile, where `tile` is the table's."""
    trial, table = _on_trial.get(), asdict(tile)  # type: ignore[call-overload]
    fields = (saved(target) if trial is None else trial).get(slot, table)
    if fields.keys() != table.keys():
        warnings.warn(
            f"{path(target)} has other fields for {slot!r} than a tile has, so it is ignored",
            IgnoredWarning,
            stacklevel=1,
        )
        fields = table
    for asked in _watchers.get():
        asked[slot] = Asked(table, fields)
    return replace(tile, **fields)  # type: ignore[type-var]


@contextmanager
def watching() -> Iterator[dict[str, Asked]]:
    """Collects the slots that are asked for in the block."""
    asked: dict[str, Asked] = {}
    with setting(_watchers, (*_watchers.get(), asked)):
        yield asked


def trying(tiles: Mapping[str, Fields]) -> AbstractContextManager[None]:
    """Plans that are made in the block take these tiles in place of the file's."""
    return setting(_on_trial, tiles)


def path(target: Target) -> Path:
    return Path(os.environ.get("TILEWAVE_TILES") or user_config_dir("tilewave")) / f"tiles-{target.name}.json"


def header(target: Target) -> dict[str, Any]:
    from tilewave.runtime.compat import compiler

    return FORMAT | {"target": target.name, "triton": ".".join(compiler.VERSION.split(".")[:2])}


def read(target: Target) -> dict[str, Fields]:
    """Nothing if there is no file. One that cannot be used raises one of UNUSABLE, with the reason."""
    if not (file := path(target)).exists():
        return {}
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    contents = json.loads(file.read_bytes())
    if not isinstance(contents, dict) or not isinstance(tiles := contents.get("tiles"), dict):
        raise ValueError("it holds no tiles")
    for key, wanted in header(target).items():
        if contents.get(key) != wanted:
            raise ValueError(f"its {key} is {contents.get(key)!r:.40}, and not {wanted!r}")
    for slot, fields in tiles.items():
        if not isinstance(fields, dict) or any(
            type(n) is not int or n not in CHOICES.get(f, ()) for f, n in fields.items()
        ):
            raise ValueError(f"{slot!r:.60} is no valid tile")
    return tiles


@cache
def saved(target: Target) -> dict[str, Fields]:
    try:
        return read(target)
    except UNUSABLE as error:
        message = f"{path(target)} is ignored: {error}; run `tilewave tune` again, or delete it"
        warnings.warn(message, IgnoredWarning, stacklevel=1)
        return {}
