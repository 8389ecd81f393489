"""Granite 3, dense or with experts: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.config import NORMAL, Config, Heads
from tilewave.layers.decoder import Block, Decoder
from tilewave.models.llama import mixture

NAMES = {
    "block_sparse_moe": "mlp",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer": "gate",
    "router": "gate",
}


@dataclass(frozen=True)
class DampedBlock(Block):
    damping: float = 1.0

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        x = torch.add(x, self.mixer(self.mixer_norm(x), batch, cache), alpha=self.damping)
        return torch.add(x, self.mlp(self.mlp_norm(x)), alpha=self.damping)


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(safetensors=NAMES)
    config, heads = Config.read(checkpoint), Heads.read(checkpoint, NORMAL)

    def block(layer: WeightLoader, index: int) -> Block:
        attention = Attention.load(layer / "self_attn", config, heads, scale=attention_scale(checkpoint, heads))
        return Block.load(layer, config, attention, mixture(layer, config))

    return with_multipliers(weights, config, block)


def attention_scale(checkpoint: Checkpoint, heads: Heads) -> float:
    default = heads.size**-0.5 if checkpoint.is_gguf else 1.0
    return checkpoint.factor("attention_multiplier", "attention.scale", default=default)


def with_multipliers(weights: WeightLoader, config: Config, block: Callable[[WeightLoader, int], Block]) -> Decoder:
    gain = weights.checkpoint.factor("embedding_multiplier", "embedding_scale", default=1.0)
    damping = weights.checkpoint.factor("residual_multiplier", "residual_scale", default=1.0)
    divisor = weights.checkpoint.factor("logits_scaling", "logit_scale", default=1.0)

    def damped(layer: WeightLoader, index: int) -> DampedBlock:
        return DampedBlock(**vars(block(layer, index)), damping=damping)

    return Decoder.load(
        weights, config, damped, prologue=lambda x, _: x * gain, epilogue=lambda logits: logits / divisor
    )
