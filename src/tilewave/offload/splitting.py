"""Divides a model's layers among several GPUs. The first GPU keeps the last of them, with the output matrix."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tilewave.formats.qtensor import QTensor
from tilewave.layers.cache import SharedKV
from tilewave.layers.decoder import Decoder, Layer
from tilewave.layers.rotary import Rotary
from tilewave.layers.stages import Stage, device_of
from tilewave.offload.modules import parts_of, rebuilt
from tilewave.runtime.memory import in_words


def layer_bytes(skeleton: Decoder) -> list[int]:
    return [sum(stored.nbytes for stored in parts_of(layer, Tensor | QTensor)) for layer in skeleton.blocks]


def split(skeleton: Decoder, shares: Mapping[torch.device, float]) -> tuple[Stage, ...]:
    """Each device gets about its share of the layers' bytes. The first is the model's own device."""
    (home, _), *others = shares.items()
    ends = list(accumulate(layer_bytes(skeleton), initial=0))
    middles = [(start + end) / 2 for start, end in pairwise(ends)]
    # Layers that share a KV cache stay together, and a draft reads the last layer's.
    sources = [spec.layer for spec in skeleton.cache_specs if isinstance(spec, SharedKV)]
    latest = min([len(middles) - 1, *sources])
    stages, first, given = [], 0, 0.0
    for device, share in others:
        given += share / sum(shares.values())
        if (end := min(bisect_left(middles, given * ends[-1]), latest)) > first:
            stages.append(Stage(first, device))
            first = end
    return (*stages, Stage(first, home)) if stages else ()


def layers_of(stages: Sequence[Stage], count: int) -> list[range]:
    return [range(*ends) for ends in pairwise([*(stage.first_layer for stage in stages), count])]


def in_a_line(skeleton: Decoder, stages: Sequence[Stage]) -> str:
    sizes = layer_bytes(skeleton)
    return "; ".join(
        f"layers {layers[0]} to {layers[-1]} on {stage.device}, {in_words(sum(sizes[layers.start : layers.stop]))}"
        for stage, layers in zip(stages, layers_of(stages, len(sizes)), strict=True)
    )


def place(stages: Sequence[Stage], index: int, layer: Layer) -> Layer:
    device = device_of(stages, index)
    for rotary in parts_of(layer, Rotary):
        rotary.place(device)
    return rebuilt(layer, Tensor | QTensor, lambda stored: stored.to(device))
