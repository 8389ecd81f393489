"""An `assign` call, checked."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import TensorSpec

SHARE_UNIT = 256  # shares are rounded to its reciprocal, so that every back end counts alike
REFRESH = 8  # in every so many steps one miss is fetched even if the CPU would end sooner, so that the cache adapts


class Settings(NamedTuple):
    share: float
    most: int


class Assignment(NamedTuple):
    """The results, or their specs. -1 stands for none."""

    slots: Any  # [T, A]: of the choices that the GPU computes
    on_host: Any  # [T, A]: the experts of the others
    fetched: Any  # [most]: the experts that must be copied into the cache first
    fetched_slots: Any  # [most]


@dataclass(frozen=True)
class Assign:
    experts: TensorSpec
    table: TensorSpec
    counts: TensorSpec
    share: int  # in `SHARE_UNIT`s
    results: Assignment


def check(buffers: TensorSpecs, settings: Settings) -> Assign:
    experts = buffers["experts"].expect([torch.int32], "tokens", "chosen")
    table, counts = buffers["table"].expect([torch.int32], 2, "experts"), buffers["counts"].expect([torch.int64], 2)
    shapes = Assignment(experts.shape, experts.shape, [settings.most], [settings.most])
    results = Assignment(*(TensorSpec.new(name, shape, torch.int32) for name, shape in shapes._asdict().items()))
    return Assign(experts, table, counts, round(settings.share * SHARE_UNIT), results)
