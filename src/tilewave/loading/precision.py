"""The type that a model computes in, and whether its matmuls round to 8 bits."""

import torch

from tilewave import models
from tilewave import target as targets
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.errors import InvalidValueError
from tilewave.formats.codec import FLOAT_TYPES
from tilewave.layers.cache import float_type
from tilewave.loading.options import LoadOptions
from tilewave.runtime.preference import Rounding
from tilewave.runtime.tensor_spec import FLOATS, type_name

_TYPES = {name: dtype for short, dtype in FLOAT_TYPES.items() if dtype in FLOATS for name in (short, type_name(dtype))}


def activation_type(options: LoadOptions, device: torch.device, checkpoint: Checkpoint) -> torch.dtype:
    """Float16 rounds eight times as finely as bfloat16, but ends at 65504, so it must be known to be enough."""
    if options.dtype is not None:
        if (name := str(options.dtype).removeprefix("torch.")) not in _TYPES:
            raise InvalidValueError(f"dtype is {options.dtype!r}; it must be float16, bfloat16 or float32")
        return _TYPES[name]
    if device.type == "cpu":
        return torch.float32
    if of_cache := float_type([format for format in options.cache_formats() if format]):
        return of_cache
    if _fits_float16(checkpoint):
        return torch.float16
    has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def rounding(options: LoadOptions, device: torch.device, checkpoint: Checkpoint, dtype: torch.dtype) -> Rounding:
    """By default where that pays: on a CPU, for FP8 if the checkpoint asks, and where 8 bits are four times as fast."""
    if options.activation_bits:
        return options.activation_bits == 8
    if device.type != "cuda":
        return options.dtype is None or dtype != torch.float32
    if dtype == torch.float32:  # no GPU rounds that, and nor should a stage on the CPU beside it
        return None
    target = targets.installed(device.index)
    if checkpoint.fp8_activations is not None:
        return checkpoint.fp8_activations or None
    return True if target and target.rates.integer >= 4 * target.rates.matrix else "auto"


def sixteen_bit_type(checkpoint: Checkpoint) -> torch.dtype:
    return torch.float16 if _fits_float16(checkpoint) else torch.bfloat16


def _fits_float16(checkpoint: Checkpoint) -> bool:
    architecture = models.architecture(checkpoint)
    stored = checkpoint.settings.get("dtype", checkpoint.settings.get("torch_dtype"))
    is_narrow = stored != "bfloat16" if checkpoint.is_gguf else stored == "float16"
    return is_narrow and (architecture is None or architecture.fits_float16) and not checkpoint.has_weight_scales
