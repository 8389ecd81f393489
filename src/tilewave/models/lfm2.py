"""LFM2 and LFM2.5: short gated convolutions in most layers and attention in the rest, dense or with experts."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.cache import RecurrentState
from tilewave.layers.config import NEOX, Config, Heads, without_attention
from tilewave.layers.decoder import Block, Decoder, FeedForward, Mixer
from tilewave.layers.experts import Mixture
from tilewave.layers.gated_delta import load_taps
from tilewave.layers.linear import Linear
from tilewave.layers.mlp import Mlp
from tilewave.layers.norm import Input
from tilewave.models.deepseek2 import grouped_routing
from tilewave.ops.convolve import convolve
from tilewave.ops.convolve.problem import MAX_WIDTH

_NAMES = {
    **{"operator_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "embedding_norm": "norm"},
    **{"q_layernorm": "q_norm", "k_layernorm": "k_norm", "self_attn.out_proj": "self_attn.o_proj"},
    **{"feed_forward": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
    "expert_bias": "gate.e_score_correction_bias",
}


@dataclass(frozen=True)
class ShortConvolution:
    projection: Linear  # for a gate before the convolution, a gate after it, and its input
    taps: Tensor
    bias: Tensor | None
    output: Linear

    @classmethod
    def load(cls, weights: WeightLoader, config: Config) -> Self:
        size, width = config.hidden_size, weights.checkpoint.size("conv_L_cache", "shortconv.l_cache", most=MAX_WIDTH)
        projection, taps = (
            Linear.load(weights, {"in_proj": 3 * size}, size),
            load_taps(weights, "conv.weight", size, width),
        )
        bias = weights.tensor("conv.bias", size, dtype=torch.float32) if weights.has("conv.bias") else None
        return cls(projection, taps, bias, Linear.load(weights, {"out_proj": size}, size))

    @property
    def cache_spec(self) -> RecurrentState:
        return RecurrentState(((len(self.taps) - 1, self.taps.shape[1]),))

    def __call__(self, x: Input, batch: Batch, cache: list[Tensor], residual: Tensor | None = None) -> Tensor:
        before, after, values = self.projection(x).chunk(3, 1)
        out = batch.recur(partial(convolve, batch.by_sequence(before * values), self.taps, cache[0], bias=self.bias))
        return self.output(out.flatten(0, 1) * after, residual=residual)


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf={"token_embd_norm": "model.norm", "shortconv": "conv"}, safetensors=_NAMES)
    checkpoint.assumed = {
        **{"rope_theta": 1e6, "rms_norm_eps": checkpoint.factor("norm_eps", default=1e-5), "norm_topk_prob": True},
        "tie_word_embeddings": checkpoint.get("tie_embedding", default=True),
    }
    config = Config.read(checkpoint)
    if isinstance(attending := checkpoint.get("full_attn_idxs"), list):
        kinds = ["full_attention" if index in attending else "conv" for index in range(config.layers)]
        checkpoint.assumed = {**checkpoint.assumed, "layer_types": kinds}
    convolves = without_attention(checkpoint, config, "conv")
    dense_layers = checkpoint.size("num_dense_layers", "leading_dense_block_count", default=0)

    def mixer(layer: WeightLoader, index: int) -> Mixer:
        if convolves[index]:
            return ShortConvolution.load(layer / "conv", config)
        return Attention.load(layer / "self_attn", config, Heads.read(checkpoint, NEOX, layer=index), qk_norm=True)

    def mlp(weights: WeightLoader, index: int) -> FeedForward:
        if config.has_experts and index >= dense_layers:
            return Mixture.load(weights, config, grouped_routing(checkpoint, sigmoid=True))
        stored = weights.info("up_proj.weight")  # config.json has the size before several adjustments
        return Mlp.load(weights, config, stored.shape[0] if stored and stored.shape else None)

    def block(layer: WeightLoader, index: int) -> Block:
        return Block.load(layer, config, mixer(layer, index), mlp(layer / "mlp", index))

    return Decoder.load(weights, config, block)
