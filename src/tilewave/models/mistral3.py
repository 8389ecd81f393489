"""Ministral 3 and Devstral 2: Mistral with queries that grow with the position."""

from dataclasses import dataclass

from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint, GgufRope
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache
from tilewave.layers.config import Config, Heads, rope_settings, sliding_windows
from tilewave.layers.decoder import Block, Decoder

QUERY_SCALES = "query scales"


class GrowingAttention(Attention):
    def attend(self, q: Tensor, batch: Batch, cache: Cache) -> Tensor:
        return super().attend(q * batch.carried[QUERY_SCALES], batch, cache)


@dataclass(frozen=True)
class Growth:
    beta: float
    period: int

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        scales = 1 + self.beta * (batch.positions // self.period).float().log1p()
        batch.carried[QUERY_SCALES] = scales.to(x.dtype)[:, None, None]
        return x


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    checkpoint.assumed = {"rms_norm_eps": 1e-5}
    config = Config.read(checkpoint)
    yarn = {"mscale": 1.0, "mscale_all_dim": checkpoint.factor("rope.scaling.yarn_log_multiplier", default=0.0)}
    heads = Heads.read(checkpoint, GgufRope("normal", yarn))
    windows = sliding_windows(checkpoint, config, ["sliding_window" in checkpoint.settings] * config.layers)
    growth = read_growth(checkpoint, config)

    def block(layer: WeightLoader, index: int) -> Block:
        kind = GrowingAttention if growth else Attention
        return Block.load(layer, config, kind.load(layer / "self_attn", config, heads, window=windows[index]))

    return Decoder.load(weights, config, block, prologue=growth)


def read_growth(checkpoint: Checkpoint, config: Config) -> Growth | None:
    checkpoint.assumed = {**checkpoint.assumed, **rope_settings(checkpoint)}
    beta = checkpoint.factor("llama_4_scaling_beta", "attention.temperature_scale", default=0.0)
    keys = "original_max_position_embeddings", "attention.temperature_length", "rope.scaling.original_context_length"
    return Growth(beta, checkpoint.size(*keys, default=config.trained_context)) if beta else None
