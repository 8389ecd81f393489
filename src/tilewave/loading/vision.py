"""Finds a model's vision tower, and checks it. None of its weights is read."""

from collections.abc import Callable
from functools import partial

import torch

from tilewave import checkpoints
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.engine.device_memory import step_bytes
from tilewave.engine.limits import MAX_CAPTURED_TOKENS
from tilewave.errors import ModelError
from tilewave.layers.cache import PagedKV
from tilewave.layers.decoder import Decoder
from tilewave.loading.options import LoadOptions
from tilewave.vision.encoder import Encoder
from tilewave.vision.gemma3 import Gemma3
from tilewave.vision.gemma4 import Gemma4
from tilewave.vision.qwen3vl import Qwen3Vl
from tilewave.vision.smolvlm import SmolVlm
from tilewave.vision.tower import Preprocessing, Tower

# By config.json's `model_type`, and by GGUF's `projector_type`.
_TOWERS: dict[str, Callable[[WeightLoader, int, Preprocessing], Tower]] = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen3vl_merger"), Qwen3Vl),
    **dict.fromkeys(("gemma4", "gemma4v"), Gemma4),
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlm),
    "gemma3": Gemma3,
}


def find(checkpoint: Checkpoint, decoder: Decoder, options: LoadOptions) -> Encoder | str:
    """Or why there is none. A tower that nobody named never keeps the model from reading text."""
    if options.mmproj is False:
        return "it was loaded without its vision tower"
    try:
        if (part := checkpoints.vision_part(checkpoint, options.mmproj, options.mmap)) is None:
            return "it has no vision tower" + ("; name one with mmproj (--mmproj)" if checkpoint.is_gguf else "")
        return _checked(part, decoder)
    except ModelError as error:
        if options.mmproj is not None:
            raise
        return str(error)


def _checked(part: Checkpoint, decoder: Decoder) -> Encoder:
    kind = str(part.get("vision.projector_type", "projector_type", "model_type"))
    if kind not in _TOWERS:
        raise ModelError(
            f"{part.description} has a vision tower of the kind {kind!r:.40}; tilewave runs {', '.join(_TOWERS)}"
        )
    width, preprocessing = decoder.config.hidden_size, part.preprocessing()
    if (outputs := part.size("vision.projection_dim", default=width)) != width:
        raise ModelError(f"{part.description} is the tower of a model of width {outputs}, and this one's is {width}")
    preference = (
        decoder.preference if decoder.layout == "file" else decoder.preference._replace(rounds_activations=False)
    )
    weights = WeightLoader(part, torch.device("meta"), decoder.dtype, layout=decoder.layout, preference=preference)
    weights.skip("a", "mm.a")  # for sound
    build = partial(_build, _TOWERS[kind], width, preprocessing)
    encoder = Encoder(build, weights, decoder.device, width, step_bytes(decoder, MAX_CAPTURED_TOKENS, 0))
    specs = decoder.cache_specs[: len(decoder.blocks)]
    if any(isinstance(spec, PagedKV) and bool(spec.rotary.on_axes) != encoder.tower.has_axes for spec in specs):
        raise ModelError(f"{part.description} is the tower of another kind of model, whose positions differ")
    if encoder.tower.has_axes and any(isinstance(spec, PagedKV) and spec.rotary.varies for spec in specs):
        raise ModelError("its RoPE varies with a sequence's length, and tilewave runs that on one axis only")
    return encoder


def _build(kind: Callable[..., Tower], outputs: int, preprocessing: Preprocessing, weights: WeightLoader) -> Tower:
    return kind(weights, outputs, preprocessing)
