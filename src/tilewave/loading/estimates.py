"""What a model would take of this machine. None of its weights is read."""

from math import inf, prod
from typing import Literal, NamedTuple

from tilewave import models
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.engine.device_memory import working_bytes
from tilewave.engine.limits import Limits
from tilewave.errors import OutOfMemoryError
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.fitting import CHAT_CONTEXT
from tilewave.loading.options import LoadOptions
from tilewave.loading.precision import activation_type
from tilewave.runtime import memory

_BESIDE_WEIGHTS = 0.2  # of their size, for a draft and a vision tower


class Demand(NamedTuple):
    """Bytes of the device's memory."""

    total: float  # infinite for a model that should have the device to itself
    cache: int = 0  # of those: the KV cache of a long chat


def demand(checkpoint: Checkpoint, options: LoadOptions) -> Demand:
    """It raises for a model that tilewave would refuse."""
    if models.needs_transformers(checkpoint):
        return Demand(inf)
    blueprint = Blueprint.of(checkpoint, options)
    skeleton, format = blueprint.skeleton, blueprint.cache_format()
    if options.is_placed_by_hand or options.gpu_memory is not None:
        return Demand(inf)
    tokens = options.cache_tokens or options.context or min(skeleton.config.trained_context, CHAT_CONTEXT)
    step = options.step_tokens or Limits.step_tokens
    empty, full = (working_bytes(skeleton, format, count, step, options.sequences) for count in (0, tokens))
    return Demand(blueprint.weight_bytes * (1 + _BESIDE_WEIGHTS) + full, full - empty)


def fits(checkpoint: Checkpoint, options: LoadOptions) -> Literal["yes", "with host memory", "no"]:
    """In the memory that is free now."""
    if models.needs_transformers(checkpoint):
        device = options.chosen_device()
        parameters = sum(prod(info.shape) for info in checkpoint.tensors.values())
        size = parameters * activation_type(options, device, checkpoint).itemsize
    else:
        blueprint = Blueprint.of(checkpoint, options)
        try:
            fit = blueprint.fit
        except OutOfMemoryError:
            return "no"
        device, size = blueprint.device, fit.needs.gpu
        if fit.placement:
            return "with host memory"
    return "yes" if (free := memory.available(device)) is None or size <= free else "no"
