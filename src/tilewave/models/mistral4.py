"""Mistral Small 4: DeepSeek-V2's layers, with Ministral 3's queries that grow with the position."""

from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache
from tilewave.layers.config import Config
from tilewave.layers.decoder import Block, Decoder
from tilewave.layers.latent_attention import LatentAttention
from tilewave.models import deepseek2
from tilewave.models.mistral3 import QUERY_SCALES, read_growth


class GrowingLatentAttention(LatentAttention):
    def attend(self, q: Tensor, batch: Batch, cache: Cache) -> Tensor:
        return super().attend(q * batch.carried[QUERY_SCALES], batch, cache)


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf=deepseek2.GGUF_NAMES)
    checkpoint.expect("n_group", 1)
    checkpoint.assumed = {"norm_topk_prob": not checkpoint.is_gguf}
    config, heads = Config.read(checkpoint), deepseek2.latent_heads(checkpoint)
    growth = read_growth(checkpoint, config)

    def block(layer: WeightLoader, index: int) -> Block:
        attention = (GrowingLatentAttention if growth else LatentAttention).load(layer / "self_attn", config, heads)
        return Block.load(layer, config, attention, deepseek2.mixture(layer, config, index, sigmoid=False))

    return Decoder.load(weights, config, block, prologue=growth)
