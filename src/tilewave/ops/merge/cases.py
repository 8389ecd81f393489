"""Cases for `merge_attention`: the merged parts must equal attention over all the keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tilewave.ops.attention import reference
from tilewave.ops.attention.cases import LIMITS
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.merge import merge_attention
from tilewave.runtime.tensor_spec import type_name


@dataclass(frozen=True)
class MergeCase:
    keys: tuple[int, ...]  # in each part
    dtype: torch.dtype = torch.float16
    size: int = 128
    sinks: bool = False

    op = "merge_attention"

    @property
    def name(self) -> str:
        return f"{type_name(self.dtype)},keys={'+'.join(map(str, self.keys))},size={self.size}{',sinks' * self.sinks}"

    def build(self, device: torch.device) -> Trial:
        random = Random(torch.device("cpu"))
        q, k, v = (random.normal(tokens, 3, self.size) for tokens in (7, sum(self.keys), sum(self.keys)))
        sinks = random.normal(3) if self.sinks else None
        parts = [
            reference.attend(q, *kv) for kv in zip(k.split(list(self.keys)), v.split(list(self.keys)), strict=True)
        ]
        outs = [out.to(self.dtype).to(device) for out, _ in parts]
        lses = [lse.float().to(device) for _, lse in parts]

        def error(result: Any) -> float:
            return max(map(nmse, result, reference.attend(q, k, v, sinks=sinks)))

        kwargs = {} if sinks is None else {"sinks": sinks.to(device)}
        return Trial(merge_attention, (outs, lses), kwargs, error, LIMITS[self.dtype])


def conformance() -> Iterator[MergeCase]:
    yield from (MergeCase((5, 20), dtype) for dtype in LIMITS)
    yield MergeCase((0, 9, 0, 1, 30), size=72, sinks=True)
    yield MergeCase((0, 0), size=576)
