"""Cases for `prepare`. The truth is worked out token by token, from lists."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import torch

from tilewave.ops.case import Random, Trial
from tilewave.ops.prepare import PageLists, Scheduled, SequenceTable, prepare
from tilewave.ops.prepare.problem import Prepared

_PAGE_SIZE = 16


class NewTokens(NamedTuple):
    start: int
    length: int
    in_table: bool = False
    first_page: int = 0


@dataclass(frozen=True)
class PrepareCase:
    sequences: tuple[NewTokens, ...]
    padding: int = 0  # tokens

    op = "prepare"

    @property
    def name(self) -> str:
        return f"tokens={[new.length for new in self.sequences]},padding={self.padding}"

    def build(self, device: torch.device) -> Trial:
        source, ints = random.Random(0), Random(device).indices
        width = max(new.start + new.length for new in self.sequences) // _PAGE_SIZE + 3
        want = Prepared([], [], [], [], [], [])
        computed, next_tokens, known, lists = [], [], [], []
        for start, length, in_table, first_page in self.sequences:
            tokens, wrong = (source.sample(range(1, 2**17), max(length, 4)) for _ in range(2))
            computed.append(start if in_table else 77)
            next_tokens.append((tokens if in_table else wrong)[:4])
            known += (wrong if in_table else tokens)[:length]
            lists.append(source.sample(range(1, 2**20), -(-(start + length) // _PAGE_SIZE) - first_page))
            pages, positions = [0] * first_page + lists[-1], range(start, start + length)
            want.tokens.extend(tokens[:length])
            want.positions.extend(positions)
            want.rope_positions.extend(at - start // 3 for at in positions)
            want.slots.extend(pages[at // _PAGE_SIZE] * _PAGE_SIZE + at % _PAGE_SIZE for at in positions)
            want.seq_lens.append(start + length)
            want.block_table.append(pages + [0] * (width - len(pages)))
        for values, padding in (
            (known, 9),
            (want.tokens, 0),
            (want.positions, 0),
            (want.rope_positions, 0),
            (want.slots, -1),
        ):
            values.extend([padding] * self.padding)

        def error(got: Prepared) -> float:
            return float(sum(result.tolist() != right for result, right in zip(got, want, strict=True)))

        step = Scheduled(
            rows=ints(range(len(computed))[::-1]),
            starts=ints([-1 if new.in_table else new.start for new in self.sequences]),
            cu_seqlens=ints([0, *accumulate(new.length for new in self.sequences)]),
            known_tokens=ints(known),
        )
        first_pages = [new.first_page for new in self.sequences]
        pages_of_all = PageLists(ints([*chain(*lists)]), ints([0, *accumulate(map(len, lists))]), ints(first_pages))
        table = SequenceTable(ints(computed[::-1]), ints(next_tokens[::-1]))
        shifts = ints([-(new.start // 3) for new in self.sequences])
        return Trial(prepare, (table, step, pages_of_all, shifts, width, _PAGE_SIZE), {}, error, 0.0)


def conformance() -> Iterator[PrepareCase]:
    yield PrepareCase((NewTokens(15, 1, in_table=True),))
    yield PrepareCase((NewTokens(9000, 4, True, 550), NewTokens(30, 600), NewTokens(0, 1), NewTokens(0, 0)), 530)
