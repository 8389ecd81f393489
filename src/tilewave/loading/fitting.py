"""Decides where a model's weights lie: as the options say, or else on one GPU, on several, or partly on the host."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from tilewave.engine.device_memory import working_bytes
from tilewave.errors import OutOfMemoryError
from tilewave.layers.cache import CacheFormat
from tilewave.layers.decoder import Decoder
from tilewave.layers.stages import Stage
from tilewave.loading.options import LoadOptions
from tilewave.offload import splitting
from tilewave.offload.placement import Needs, Placement, Sizes
from tilewave.runtime import memory

_LEAST_CONTEXT, _LEAST_STEP = 4096, 512  # tokens, for which a model that stays whole must leave room
CHAT_CONTEXT = 2**15 + 2**11  # is set aside once experts leave anyway, since it costs only some of their cache
_STREAMING_STEPS = (4096, 2048)  # each step of a prompt copies all those experts over the bus
_UNPINNED_BYTES, _UNPINNED_SHARE = 2**31, 0.1  # of the host's free memory, since pinned pages cannot be reclaimed


class Fit(NamedTuple):
    placement: Placement
    needs: Needs
    step_tokens: int | None = None  # in place of the default
    description: str = ""
    stages: tuple[Stage, ...] = ()


def fit_on_several(
    skeleton: Decoder, weight_bytes: int, format: CacheFormat, options: LoadOptions, rooms: Mapping[torch.device, int]
) -> Fit | None:
    """By `tensor_split`, or by their free memory if the model needs several GPUs and they are enough.

    `rooms` is what each has for tensors, and begins with the model's own.
    """
    sizes, home = splitting.layer_bytes(skeleton), next(iter(rooms))
    context = min(options.cache_tokens or options.context or _LEAST_CONTEXT, skeleton.config.trained_context)
    step, whole = (working_bytes(skeleton, format, n, _LEAST_STEP, options.sequences) for n in (0, context))
    left = {device: room - step - (device == home) * (weight_bytes - sum(sizes)) for device, room in rooms.items()}
    if options.tensor_split:
        shares = {device: options.tensor_split[device.index] for device in rooms}
    elif weight_bytes + whole <= rooms[home] or sum(sizes) + whole - step > sum(left.values()):
        return None
    else:
        shares = {device: max(size, 0) for device, size in left.items()}
    if not (stages := splitting.split(skeleton, shares)):
        return None
    for stage, layers in zip(stages, splitting.layers_of(stages, len(sizes)), strict=True):
        if (size := sum(sizes[layers.start : layers.stop])) > left[stage.device]:
            if not options.tensor_split:
                return None
            raise OutOfMemoryError(
                f"out of memory on {stage.device}: its {len(layers)} layers need {memory.in_words(size)}, and it has "
                f"{memory.in_words(max(left[stage.device], 0))} for them; change tensor_split (-ts)"
            )
    on_home = weight_bytes - sum(sizes[: stages[-1].first_layer])
    return Fit(Placement(), Needs(on_home, 0), None, splitting.in_a_line(skeleton, stages), stages)


def fit(
    skeleton: Decoder,
    weight_bytes: int,
    format: CacheFormat,
    options: LoadOptions,
    room: int,
    *,
    is_unified: bool,
    can_unmap: bool = False,
) -> Fit:
    """`room` is what the GPU has for tensors. Where it `can_unmap`, a tensor shrinks and keeps its address."""
    config, free = skeleton.config, memory.on_host()
    host_room = free - max(_UNPINNED_BYTES, int(_UNPINNED_SHARE * free))

    @cache
    def sizes() -> Sizes:
        return Sizes(skeleton, weight_bytes, is_unified=is_unified)

    def for_weights(context: int, step_tokens: int) -> int:
        tokens = min(context, options.context or config.trained_context)
        return room - working_bytes(skeleton, format, tokens, options.step_tokens or step_tokens, options.sequences)

    def chosen(placement: Placement, step_tokens: int | None) -> Fit:
        if not placement:
            return Fit(placement, Needs(weight_bytes, 0))
        placement = replace(placement, is_elastic=can_unmap and placement.cached_experts > 0)
        if (needs := sizes().needs(placement)).host > host_room:
            raise OutOfMemoryError(
                f"out of memory on the host: these weights need {memory.in_words(needs.host)} there, and "
                f"{memory.in_words(max(host_room, 0))} can be pinned; leave more on the GPU, or use a smaller model"
            )
        return Fit(placement, needs, step_tokens if config.has_experts else None, sizes().in_words(placement))

    if options.gpu_layers is not None or options.cpu_expert_layers is not None:
        host_layers = 0 if options.gpu_layers is None else max(config.layers + 1 - options.gpu_layers, 0)
        asked = Placement(host_layers, options.cpu_expert_layers or 0)
        return chosen(asked and sizes().clamped(asked), _STREAMING_STEPS[0])
    wanted = options.cache_tokens or options.context or _LEAST_CONTEXT
    if weight_bytes <= for_weights(wanted, _LEAST_STEP):
        return chosen(Placement(), None)
    for step_tokens in _STREAMING_STEPS if config.has_experts else ():
        placement = sizes().fit(for_weights(max(wanted, CHAT_CONTEXT), step_tokens), host_room)
        if placement is not None and not placement.host_layers:
            return chosen(placement, step_tokens)
    for context in (wanted, _LEAST_CONTEXT):
        if (placement := sizes().fit(for_weights(context, _LEAST_STEP), host_room)) is not None:
            return chosen(placement, None)
    if weight_bytes < room:  # with a KV cache too small to be useful, which may yet be all that is needed
        return chosen(Placement(), None)
    least = sizes().needs(Placement(config.layers)).gpu + room - for_weights(_LEAST_CONTEXT, _LEAST_STEP)
    raise OutOfMemoryError(
        f"out of memory on the GPU and the host: the model needs {memory.in_words(weight_bytes)} for its weights, and "
        f"at least {memory.in_words(least)} on the GPU; the GPU has {memory.in_words(max(room, 0))} for it, and the "
        f"host can pin {memory.in_words(max(host_room, 0))}; use a smaller model, or the CPU alone (-dev cpu)"
    )
