"""The `torch` back end of `sample`. It reads values on the host, so on an accelerator it waits."""

import math
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewave.ops.sample.problem import KEYS, LANES, MIXERS, NOT_FINITE, Row, Sample
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Sample, tensors: Tensors) -> None:
    rows = zip(tensors["logits"], tensors["settings"].tolist(), strict=True)
    tensors["out"].copy_(torch.tensor([_choose(logits, Row(*rule)) for logits, rule in rows], device="cpu"))


def _choose(logits: Tensor, rule: Row) -> int:
    peak, likeliest = logits.max(0)
    if not math.isfinite(peak):
        return NOT_FINITE
    if rule.temperature == 0:
        return int(likeliest)
    weights = ((logits - peak) / rule.temperature).exp()
    if 0 < rule.top_k < len(logits):
        weights.masked_fill_(logits < logits.topk(int(rule.top_k), sorted=False).values.min(), 0)
    allowed = rule.top_p * float(weights.sum())
    weights.masked_fill_(weights < rule.min_p, 0)
    draws = (_uniform(int(rule.key), number) for number in count(1))
    while True:
        lanes = pad(weights, (0, -len(weights) % LANES)).view(-1, LANES)
        lane = _pick(lanes.sum(0), next(draws))
        token = _pick(lanes[:, lane], next(draws)) * LANES + lane
        weights.masked_fill_(logits <= logits[token], 0)
        likelier = float(weights.sum())
        if rule.top_p == 1 or likelier < allowed or likelier == 0:
            return token


def _pick(weights: Tensor, draw: float) -> int:
    totals = weights.cumsum(0)
    return int(((totals > draw * totals[-1]) & (weights > 0)).byte().argmax())


def _uniform(key: int, number: int) -> float:
    bits = (key + number * MIXERS[0]) % 2**32
    bits = (bits ^ bits >> 16) * MIXERS[1] % 2**32
    bits = (bits ^ bits >> 13) * MIXERS[2] % 2**32
    return ((bits ^ bits >> 16) >> 8) / KEYS
