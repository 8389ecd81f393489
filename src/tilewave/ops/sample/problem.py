"""A `sample` call, checked, and the conventions by which both back ends draw the same tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewave.errors import InvalidValueError
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import TensorSpec

NOT_FINITE = -1
KEYS = 2**24  # float32 holds every whole number below this
LANES = 8192  # token t lies in lane t % LANES. A draw picks a lane, and then one of its tokens
MAX_VOCABULARY = 256 * LANES
MIXERS = (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35)  # the golden ratio, and the multipliers of MurmurHash3's last step


class Row(NamedTuple):
    """One row's settings. The defaults take the likeliest token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0  # below KEYS; it decides the random numbers


@dataclass(frozen=True)
class Sample:
    logits: TensorSpec
    settings: TensorSpec
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]


def check(buffers: TensorSpecs, settings: None) -> Sample:
    logits = buffers["logits"].expect([torch.float32], "rows", "vocabulary")
    rows, vocabulary = logits.shape
    if not 0 < vocabulary <= MAX_VOCABULARY:
        raise InvalidValueError(f"the vocabulary has {vocabulary} tokens; sampling takes from 1 to {MAX_VOCABULARY}")
    rules = buffers["settings"].expect([torch.float32], rows, len(Row._fields))
    return Sample(logits, rules, buffers["out"].expect([torch.int32], rows).writable())
