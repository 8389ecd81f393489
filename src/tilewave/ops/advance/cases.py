"""Cases for `advance`, whose right results are written out."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave.ops.advance import advance
from tilewave.ops.case import Random, Trial
from tilewave.ops.prepare import Scheduled, SequenceTable

_COMPUTED, _NEXT_TOKENS = 100, [5, 6, 7, 8]  # in every row of the table, before the call


class Outcome(NamedTuple):
    start: int
    length: int
    sampled: tuple[int, ...]
    standing: int
    computed: int


_OUTCOMES = (
    Outcome(-1, 1, (6,), 1, 101),  # no draft, though the table's would have matched
    Outcome(20, 30, (9,), 1, 50),
    Outcome(-1, 4, (6, 7, 8, 9), 4, 104),
    Outcome(-1, 4, (6, 1, 8, 9), 2, 102),
    Outcome(-1, 3, (1, 7, 8), 1, 101),
    Outcome(-1, 2, (6, 7), 2, 102),
    Outcome(0, 0, (), 0, _COMPUTED),
)


@dataclass(frozen=True)
class AdvanceCase:
    op = "advance"
    name = "prompts, drafts and padding"

    def build(self, device: torch.device) -> Trial:
        ints, count = Random(device).indices, len(_OUTCOMES)
        starts, lengths, sampled, standing, computed = zip(*_OUTCOMES, strict=True)
        table = SequenceTable(ints([_COMPUTED] * count), ints([_NEXT_TOKENS] * count))
        step = Scheduled(ints(range(count)[::-1]), ints(starts), ints([0, *accumulate(lengths)]), ints([0]))
        last = [tokens[kept - 1] if kept else _NEXT_TOKENS[0] for tokens, kept in zip(sampled, standing, strict=True)]

        def error(counts: Tensor) -> float:
            got = counts.tolist(), table.computed.tolist()[::-1], table.next_tokens.tolist()[::-1]
            return float(got != (list(standing), list(computed), [[token, *_NEXT_TOKENS[1:]] for token in last]))

        cu_sampled = ints([0, *accumulate(map(len, sampled))])
        return Trial(advance, (table, step, ints([*chain(*sampled)]), cu_sampled, ints([-1] * count)), {}, error, 0.0)


def conformance() -> Iterator[AdvanceCase]:
    yield AdvanceCase()
