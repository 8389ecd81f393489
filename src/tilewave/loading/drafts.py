"""Finds the network that drafts for a model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tilewave import checkpoints
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.gguf import GgufCheckpoint
from tilewave.checkpoints.read_ahead import read_ahead
from tilewave.checkpoints.weights import WeightLoader
from tilewave.drafts import dflash, gemma4_assistant
from tilewave.drafts.prediction_block import names_in, prediction_block
from tilewave.drafts.small_model import SmallModel
from tilewave.errors import FallbackWarning, ModelError
from tilewave.layers.decoder import Decoder
from tilewave.layers.draft import DraftNetwork
from tilewave.loading.options import LoadOptions

_META = torch.device("meta")


@dataclass(frozen=True)
class DraftBlueprint:
    """Nothing is allocated yet."""

    build: Callable[[WeightLoader, Decoder], DraftNetwork]
    skeleton: DraftNetwork
    weights: WeightLoader

    def load(self, target: Decoder) -> DraftNetwork:
        checkpoint = self.weights.checkpoint
        with read_ahead(checkpoint, self.weights.names, target.device) as read:
            weights = WeightLoader(
                checkpoint, target.device, target.dtype, layout=target.layout, preference=target.preference, read=read
            )
            return self.build(weights, target)


def find(checkpoint: Checkpoint, target: Decoder, options: LoadOptions) -> DraftBlueprint | None:
    """`target` is on the meta device."""
    if options.draft in (None, "ngram"):
        return None
    if options.draft not in ("auto", "mtp"):
        return _of_source(checkpoints.find(options.draft, options.mmap, is_draft=True), checkpoint, target)
    try:
        if names_in(checkpoint, target):
            return _checked(prediction_block, checkpoint, target)
        if beside := checkpoints.draft_beside(checkpoint, options.mmap):
            return _of_source(beside, checkpoint, target)
    except ModelError as error:
        if options.draft == "mtp":
            raise
        warnings.warn(f"the model's draft is not used: {error}", FallbackWarning, stacklevel=5)
    if options.draft == "mtp":
        raise ModelError(f"{checkpoint.description} has no prediction block")
    return None


def _of_source(source: Checkpoint, checkpoint: Checkpoint, target: Decoder) -> DraftBlueprint:
    if dflash.is_dflash(source):
        return _checked(dflash.DFlash, source, target, is_whole=True)
    if source.settings.get("model_type") in gemma4_assistant.MODEL_TYPES:
        return _checked(gemma4_assistant.Gemma4Assistant, source, target, is_whole=True)
    is_alike = source.settings.get("model_type") == checkpoint.settings.get("model_type")
    if is_alike and isinstance(source, GgufCheckpoint) and isinstance(checkpoint, GgufCheckpoint) and source.is_partial:
        source.read_like(checkpoint)
        return _checked(prediction_block, source, target)
    return _checked(SmallModel, source, target, is_whole=True)


def _checked(
    build: Callable[[WeightLoader, Decoder], DraftNetwork], source: Checkpoint, target: Decoder, is_whole: bool = False
) -> DraftBlueprint:
    """A setting that a draft does not read can only lower its acceptance. A tensor means that it is of another kind."""
    weights = WeightLoader(source, _META, target.dtype, layout=target.layout, preference=target.preference)
    skeleton = build(weights, target)
    if is_whole:
        weights.report_unused_tensors()
    return DraftBlueprint(build, skeleton, weights)
