"""Looks for a faster tile, by steps from the best so far to its neighbours."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from tilewave.runtime.tuning import CHOICES, Fields

LEAST_GAIN = 0.03
_REPEATS = 3
_SHARED_BY_WARPS = ("rows", "keys", "columns")


class Bench(Protocol):
    def usable(self, tiles: Sequence[Fields]) -> list[Fields]:
        """Those that compile, fit and do not spill."""

    def microseconds(self, tile: Fields) -> float: ...

    def is_right(self, tile: Fields) -> bool: ...


class Found(NamedTuple):
    tile: Fields
    table_us: float
    us: float


def neighbours(tile: Fields, fixed: Sequence[str]) -> Iterator[Fields]:
    """One field up or down; or a side together with the warps, which leaves each warp the same registers."""
    free = [name for name in tile if name not in fixed]
    for names in [*([name] for name in free), *([name, "warps"] for name in free if name in _SHARED_BY_WARPS)]:
        for direction in (1, -1):
            places = {name: CHOICES[name].index(tile[name]) + direction for name in names}
            if all(0 <= place < len(CHOICES[name]) for name, place in places.items()):
                yield {**tile, **{name: CHOICES[name][place] for name, place in places.items()}}


def climb(bench: Bench, table: Fields, start: Fields, fixed: Sequence[str], has_time: Callable[[], bool]) -> Found:
    """`start` is an earlier result, or the table's tile. The table's stays unless every timing of another beats it."""
    best, least, seen = table, bench.microseconds(table), [table]
    candidates = [start, *neighbours(start, fixed)]
    while True:
        new = [tile for tile in candidates if tile not in seen]
        seen += new
        timed = sorted(((bench.microseconds(tile), tile) for tile in bench.usable(new)), key=lambda timing: timing[0])
        better = next((timing for timing in timed if timing[0] < 0.99 * least and bench.is_right(timing[1])), None)
        if better:
            least, best = better
        if not better or not has_time():
            break
        candidates = list(neighbours(best, fixed))

    before, after = zip(*((bench.microseconds(table), bench.microseconds(best)) for _ in range(_REPEATS)), strict=True)
    if max(after) < (1 - LEAST_GAIN) * min(before):
        return Found(best, min(before), min(after))
    return Found(table, min(before), min(before))
