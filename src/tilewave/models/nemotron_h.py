"""Nemotron-H, Nano 2 and 3. A layer is only one of Mamba-2, attention without RoPE, experts or an MLP."""

import re
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.gguf.names import TENSORS
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers import mamba2
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.cache import CacheSpec, RecurrentState
from tilewave.layers.config import NORMAL, Config, Heads
from tilewave.layers.decoder import Decoder, FeedForward, Mixer
from tilewave.layers.experts import Experts, Mixture, Router
from tilewave.layers.linear import Linear
from tilewave.layers.mamba2 import Mamba2, MambaHeads
from tilewave.layers.mlp import Mlp
from tilewave.layers.norm import Input, RmsNorm
from tilewave.models.deepseek2 import grouped_routing

_NAMES = {"backbone": "model", "embeddings": "embed_tokens", "norm_f": "norm"}
_GGUF_NAMES = {
    **{
        name: re.sub(r"^(self_attn|mlp|mamba)\.", "mixer.", usual)
        for name, usual in (TENSORS | mamba2.GGUF_NAMES).items()
    },
    **{"attn_norm": "norm", "ffn_latent_down": "mixer.fc1_latent_proj", "ffn_latent_up": "mixer.fc2_latent_proj"},
}
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}


@dataclass(frozen=True)
class MixerLayer:
    norm: RmsNorm
    mixer: Mixer

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        return self.mixer(self.norm(x), batch, cache, residual=x)


@dataclass(frozen=True)
class FeedForwardLayer:
    norm: RmsNorm
    mlp: FeedForward

    cache_spec = RecurrentState(())

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        return self.mlp(self.norm(x), residual=x)


@dataclass(frozen=True)
class LatentMixture:
    """Its routed experts work in a narrower space."""

    router: Router
    narrow: Linear
    experts: Experts
    widen: Linear
    shared: Mlp

    def __call__(self, x: Input, residual: Tensor | None = None) -> Tensor:
        normed, experts, routing_weights = self.router(x)
        mixed = self.experts(self.narrow(normed), experts, routing_weights, None, None, is_routed_early=True)
        return self.widen(mixed, residual=self.shared(normed, residual))


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf=_GGUF_NAMES, safetensors=_NAMES)
    weights.skip("mtp")
    checkpoint.expect("mlp_hidden_act", "relu2")
    letters = _letters(checkpoint)
    epsilon = checkpoint.factor("layer_norm_epsilon", "attention.layer_norm_epsilon", default=1e-5)
    checkpoint.assumed = {
        "num_hidden_layers": len(letters),
        "rms_norm_eps": epsilon,
        "norm_topk_prob": not checkpoint.is_gguf,
    }
    config, mamba_heads = replace(Config.read(checkpoint, gate=None), gate="relu2"), MambaHeads.read(checkpoint)
    checkpoint.expect("num_hidden_layers", len(letters))

    def block(layer: WeightLoader, index: int) -> MixerLayer | FeedForwardLayer:
        norm, part, letter = RmsNorm.load(layer / "norm", config), layer / "mixer", letters[index]
        if letter == "M":
            return MixerLayer(norm, Mamba2.load(part, config, mamba_heads))
        if letter == "*":
            return MixerLayer(
                norm, Attention.load(part, config, Heads.read(checkpoint, NORMAL, layer=index).without_rope())
            )
        if letter == "E":
            return FeedForwardLayer(norm, _mixture(part, config))
        return FeedForwardLayer(norm, Mlp.load(part, config, checkpoint.size("intermediate_size", layer=index)))

    return Decoder.load(weights, config, block, predicts=False)


def _letters(checkpoint: Checkpoint) -> str:
    """One for each layer, as in `hybrid_override_pattern`."""
    with checkpoint.reading_settings():
        if checkpoint.is_gguf:
            mlp = "E" if checkpoint.get("num_local_experts") else "-"
            sizes = zip(checkpoint.get("intermediate_size"), checkpoint.get("num_key_value_heads"), strict=True)
            return "".join(mlp if inner else "*" if heads else "M" for inner, heads in sizes)
        kinds = checkpoint.get("layers_block_type", "layer_types", "hybrid_override_pattern", default=[])
        if not kinds or {*kinds} - {*_LETTERS, *_LETTERS.values()}:
            raise ValueError(f"the layers' types are {kinds!r:.60}; each must be one of {', '.join(_LETTERS)}")
        return "".join(_LETTERS.get(kind, kind) for kind in kinds)


def _mixture(weights: WeightLoader, config: Config) -> Mixture | LatentMixture:
    size, routing = weights.checkpoint.size, grouped_routing(weights.checkpoint, sigmoid=True)
    weights.checkpoint.expect("expert_shared_count", 1)
    shared_size = size("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length")
    if not (latent := size("moe_latent_size", default=0)):
        return Mixture.load(weights, config, routing, shared_size=shared_size)
    return LatentMixture(
        Router.load(weights, config, routing),
        Linear.load(weights, {"fc1_latent_proj": latent}, config.hidden_size),
        Experts.load(weights / "experts", replace(config, hidden_size=latent), routing.experts),
        Linear.load(weights, {"fc2_latent_proj": config.hidden_size}, latent),
        Mlp.load(weights / "shared_experts", config, shared_size),
    )
