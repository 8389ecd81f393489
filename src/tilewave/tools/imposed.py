"""Times speculation with random weights. Every draft is computed and verified, but its acceptance is imposed."""

import random
import time
from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from tilewave.engine.core import Engine
from tilewave.engine.drafting.network import COMMON_TOKENS
from tilewave.engine.drafting.planner import Planner
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.request import Request
from tilewave.engine.sampler import LogitRow
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.errors import InvalidValueError
from tilewave.runtime.transfers import upload

USUAL_DRAFT = 3  # tokens

_GOLDEN_RATIO = 0.6180339887498949  # whose multiples spread evenly, so that even a short run has the right mean


def chance_for(mean: float, drafts: int) -> float:
    """Of each token's acceptance, such that a step with that many drafts gives `mean` tokens."""
    if not 1 <= mean <= drafts + 1:
        raise InvalidValueError(f"--spec-synth-len is {mean:g}; with {drafts} drafts it must be from 1 to {drafts + 1}")
    low, high = 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(middle**depth for depth in range(drafts + 1)) <= mean else (low, middle)
    return low


class ImposingEngine(Engine):
    """A token that is no accepted draft is drawn from the common part of the vocabulary, as in English and code."""

    def __init__(self, runner: NativeRunner, planner: Planner | None, chance: float) -> None:
        super().__init__(runner, prefix_cache=False, planner=planner)
        self._chance = chance
        self._draws = (number * _GOLDEN_RATIO % 1 for number in count(1))
        self._random = random.Random(0)
        self._common = min(runner.vocabulary, COMMON_TOKENS)

    def time_replies(self, sequences: int, prompt: int, reply: int) -> int:
        """Nanoseconds for `reply` tokens in each sequence, after the one that comes with its prompt."""
        options = SamplingOptions(max_new_tokens=reply + 1)
        requests = [Request(self._random.choices(range(self._common), k=prompt), options) for _ in range(sequences)]
        for request in requests:
            self.add(request)
        started = None
        while not all(request.finish_reason for request in requests):
            for event in self.step():
                if event.error:
                    raise event.error
            if started is None and requests[-1].generated:
                started = time.perf_counter_ns()
        return time.perf_counter_ns() - (started or 0)

    def _choose(self, rows: Sequence[LogitRow], logits: Tensor, settings: Tensor, sampled: Tensor) -> None:
        super()._choose(rows, logits, settings, sampled)
        entries, draw = [], 0.0
        for chunk, depth in rows:
            draw = next(self._draws) if chunk.drafts and not depth else draw
            is_accepted = depth < chunk.drafts and draw < self._chance ** (depth + 1)
            entries.append((chunk.request.row, (depth + 1) * is_accepted, self._random.randrange(self._common)))
        table_rows, columns, others = upload(entries, torch.int32, sampled.device).unbind(1)
        torch.where(columns > 0, self.runner.table.next_tokens[table_rows, columns], others, out=sampled)
