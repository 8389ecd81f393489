"""Cases for `assign`, whose right results are written out."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tilewave.ops.assign import assign
from tilewave.ops.assign.problem import Assignment
from tilewave.ops.case import Random, Trial

# Experts 0, 2, 4 and 6 are in the cache, and 4 and then 0 have been idle longest.
_SLOTS, _LAST_USED = [3, -1, 0, -1, 1, -1, 2, -1], [5, 0, 7, 1, 2, 9, 8, 0]


@dataclass(frozen=True)
class AssignCase:
    name: str
    experts: tuple[tuple[int, ...], ...]
    share: float
    most: int
    fetched: dict[int, int]  # each expert that gets a slot, with the one that it evicts
    count: int = 8
    now: int = 10  # the step's number

    op = "assign"

    def build(self, device: torch.device) -> Trial:
        ints, spare = Random(device).indices, self.count - len(_SLOTS)
        last_used = [step + self.now - 10 for step in _LAST_USED] + [0] * spare
        table, counts = ints([_SLOTS + [-1] * spare, last_used]), ints([10, 20], torch.int64)
        chosen, slots = [expert for token in self.experts for expert in token], _SLOTS + [-1] * spare
        for expert, evicted in self.fetched.items():
            slots[expert], slots[evicted] = slots[evicted], -1
        padding = [-1] * (self.most - len(self.fetched))
        want = [
            [slots[expert] for expert in chosen],
            [expert if slots[expert] < 0 else -1 for expert in chosen],
            [*self.fetched, *padding],
            [*(slots[expert] for expert in self.fetched), *padding],
            slots + [self.now if expert in chosen else step for expert, step in enumerate(last_used)],
            [10 + sum(expert in (0, 2, 4, 6) for expert in chosen), 20 + len(chosen)],
        ]

        def error(result: Assignment) -> float:
            return float([tensor.flatten().tolist() for tensor in (*result, table, counts)] != want)

        return Trial(assign, (ints(self.experts), table, counts, self.share, self.most), {}, error, 0.0)


def conformance() -> Iterator[AssignCase]:
    yield AssignCase("all hits", ((0, 6),), 1.0, 2, {})
    yield AssignCase("a slow bus", ((7, 1, 3, 5),), 1 / 3, 4, {1: 4})
    yield AssignCase("too few misses for the bus", ((7, 0),), 1 / 3, 2, {})
    yield AssignCase("the same, in a step that refreshes", ((7, 0),), 1 / 3, 2, {7: 4}, now=16)
    yield AssignCase("the busiest first, and none in use evicted", ((1, 7), (4, 7), (5, 3)), 1.0, 2, {7: 0, 1: 2})
    yield AssignCase("few idle slots", ((0, 2, 4), (1, 3, 5)), 1.0, 20, {1: 6})
    yield AssignCase("many tokens", ((299, 2, 1),) * 200 + ((299, 6, 3),), 0.5, 3, {299: 4, 1: 0}, count=300)
