"""Cases for `sample`. Each token must be one that the rules keep when they are applied to the sorted logits."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewave.ops.case import Random, Trial
from tilewave.ops.sample import sample
from tilewave.ops.sample.problem import Row

RULES = (Row(), Row(0.8, top_p=0.1), Row(5.0, top_k=3), Row(2.0, min_p=0.5), Row(3.0, 40, 0.2, 0.01), Row(1.0, 0, 0.0))


@dataclass(frozen=True)
class SampleCase:
    vocabulary: int

    op = "sample"

    @property
    def name(self) -> str:
        return f"vocabulary={self.vocabulary}"

    def build(self, device: torch.device) -> Trial:
        rules = [rule._replace(key=key) for key, rule in enumerate(RULES)]
        logits = Random(device).normal(len(rules), self.vocabulary)

        def error(tokens: Tensor) -> float:
            rows = zip(logits.cpu(), rules, tokens.tolist(), strict=True)
            return float(sum(token not in kept(row, rule) for row, rule, token in rows))

        settings = torch.tensor(rules, dtype=torch.float32).to(device)
        return Trial(sample, (logits, settings, logits.new_empty(len(rules), dtype=torch.int32)), {}, error, 0.0)


def kept(logits: Tensor, rule: Row) -> list[int]:
    logits, tokens = logits.double().topk((rule.top_k or len(logits)) if rule.temperature else 1)
    shares = (logits / (rule.temperature or 1)).softmax(0)
    stays = (shares.cumsum(0) - shares < rule.top_p) & (shares >= rule.min_p * shares[0])
    return [int(tokens[0]), *tokens[stays].tolist()]


def conformance() -> Iterator[SampleCase]:
    yield from map(SampleCase, (99, 20011))
