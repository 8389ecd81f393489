"""Gemma 4: Gemma 3 with larger global heads, and with experts, or with shared caches and embeddings for each layer."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache, CacheSpec, SharedKV
from tilewave.layers.config import NEOX, Config, Heads, read_rotary
from tilewave.layers.decoder import Decoder, Layer
from tilewave.layers.experts import Experts, Router, read_routing
from tilewave.layers.mlp import Mlp
from tilewave.layers.norm import Input, Normed, RmsNorm
from tilewave.layers.per_layer_embeddings import PerLayerEmbeddings, WithLayerInput
from tilewave.models import gemma3
from tilewave.models.gemma3 import DEFAULTS, SandwichBlock, layer_windows, soft_cap

GGUF_NAMES = gemma3.GGUF_NAMES | {
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
    **{"pre_ffw_norm_2": "pre_feedforward_layernorm_2", "layer_output_scale.weight": "layer_scalar"},
    **{"ffn_down_exps.scale": "mlp.gate.per_expert_scale", "per_layer_token_embd": "model.embed_tokens_per_layer"},
    **{"per_layer_model_proj": "model.per_layer_model_projection", "inp_gate": "per_layer_input_gate"},
    **{"per_layer_proj_norm": "model.per_layer_projection_norm", "proj": "per_layer_projection"},
    "post_norm": "post_per_layer_input_norm",
}
_NAMES = {"router.proj": "mlp.gate", "router": "mlp.gate", "experts": "mlp.experts"}


@dataclass(frozen=True)
class Gemma4Attention(Attention):
    """V is normed too. It may be K's projection, and a layer with a `source` reads that layer's cache."""

    k_is_v: bool = False
    source: int | None = None

    @property
    def cache_spec(self) -> CacheSpec:
        return super().cache_spec if self.source is None else SharedKV(self.source)

    def __call__(self, x: Input, batch: Batch, cache: Cache, residual: Tensor | None = None) -> Tensor:
        if self.k_norm is None:
            q = self.rotate(self.project(x, self.heads.count)[0], self.q_norm, batch, cache)
        else:
            q, *keys = self.project(x, self.heads.count, *[self.heads.kv_count] * (1 if self.k_is_v else 2))
            q = self.rotate_and_store(q, keys[0], keys[-1], batch, cache)
        return self.output(self.attend(q, batch, cache).flatten(1), residual=residual)


@dataclass(frozen=True)
class MlpBesideExperts:
    mlp: Mlp
    router: Router
    experts: Experts
    norms: list[RmsNorm]  # after the MLP, before the router, and before and after the experts

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, mlp: Mlp) -> Self:
        routing = read_routing(weights.checkpoint)
        names = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
        norms = [RmsNorm.load(weights / name, config) for name in names]
        gains = weights.tensor("mlp.gate.scale", config.hidden_size, dtype=torch.float32) / config.hidden_size**0.5
        norms.insert(1, replace(norms[0], weight=gains))
        router = Router.load(weights / "mlp", config, routing)
        return cls(mlp, router, Experts.load(weights / "mlp.experts", config, routing.experts), norms)

    def __call__(self, x: Input, residual: Tensor | None = None) -> Tensor:
        after_mlp, before_router, before_experts, after_experts = self.norms
        bare = x.x if isinstance(x, Normed) else x
        _, chosen, routing_weights = self.router(before_router(bare))
        routed = self.experts(before_experts.apply(bare), chosen, routing_weights, is_routed_early=True)
        return after_experts.apply(routed, residual=after_mlp.apply(self.mlp(x), residual=residual))


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf=GGUF_NAMES, safetensors=_NAMES)
    checkpoint.assumed = DEFAULTS | {"vocab_size": 262144, "sliding_window": 512, "hidden_size_per_layer_input": 256}
    if checkpoint.get("model_type") == "gemma4_unified_text":
        checkpoint.assumed = {**checkpoint.assumed, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    checkpoint.expect("use_bidirectional_attention", False, "vision")
    config = Config.read(checkpoint, gate="gelu")
    windows = layer_windows(checkpoint, config)
    sharing = checkpoint.size("num_kv_shared_layers", "attention.shared_kv_layers", default=0, most=config.layers)
    owners = {window: index for index, window in enumerate(windows[: config.layers - sharing])}
    inputs = PerLayerEmbeddings.load(weights, config)

    def block(layer: WeightLoader, index: int) -> Layer:
        shares = index >= config.layers - sharing
        with checkpoint.reading_settings():
            if shares and windows[index] not in owners:
                raise ValueError(f"layer {index} shares a KV cache, and no earlier layer of its type has one")
        attention = load_attention(
            layer / "self_attn", config, index, windows[index], owners[windows[index]] if shares else None
        )
        width = checkpoint.size("intermediate_size", layer=index) * (
            2 if shares and checkpoint.get("use_double_wide_mlp") else 1
        )
        mlp = Mlp.load(layer / "mlp", config, width)
        has_experts = checkpoint.get("enable_moe_block", "num_local_experts")
        sandwich = SandwichBlock.load(
            layer, config, attention, MlpBesideExperts.load(layer, config, mlp) if has_experts else mlp
        )
        scale = layer.tensor("layer_scalar", 1, dtype=torch.float32) if layer.has("layer_scalar") else None
        return (
            WithLayerInput.load(layer, config, sandwich, index, inputs.size, scale)
            if inputs
            else replace(sandwich, scale=scale)
        )

    def prologue(x: Tensor, batch: Batch) -> Tensor:
        x = batch.with_images(x * config.hidden_size**0.5)
        return inputs(x, batch) if inputs else x

    return Decoder.load(weights, config, block, prologue=prologue, epilogue=soft_cap(checkpoint))


def load_attention(
    weights: WeightLoader, config: Config, index: int, window: int | None, source: int | None
) -> Attention:
    checkpoint = weights.checkpoint
    heads = _heads(checkpoint, index, slides=window is not None)
    k_is_v = (
        not weights.has("v_proj.weight") if checkpoint.is_gguf else not window and checkpoint.get("attention_k_eq_v")
    )
    projected = {"q_proj": heads.count}
    if source is None:
        projected |= dict.fromkeys(["k_proj"] if k_is_v else ["k_proj", "v_proj"], heads.kv_count)
    else:
        weights.skip("k_proj", "k_norm", "v_proj")
    attention = Gemma4Attention.load(
        weights, config, heads, window=window, scale=1.0, qk_norm=True, projected_heads=projected
    )
    v_norm = attention.k_norm and replace(attention.k_norm, weight=torch.ones_like(attention.k_norm.weight))
    return replace(attention, v_norm=v_norm, k_is_v=bool(k_is_v), source=source)


def _heads(checkpoint: Checkpoint, index: int, slides: bool) -> Heads:
    size = checkpoint.size("attention.key_length_swa", "head_dim") if slides else checkpoint.size("head_dim")
    kv_count = checkpoint.size("num_key_value_heads", layer=index)
    with checkpoint.reading_settings():
        if (layers := checkpoint.get("per_layer_config")) is not None:
            overrides = {int(layer): overrides for layer, overrides in layers.items()}.get(index, {})
            size, kv_count = int(overrides.get("head_dim", size)), int(overrides.get("num_key_value_heads", kv_count))
        elif not slides and not checkpoint.is_gguf:
            size = checkpoint.size("global_head_dim", default=512)
            if checkpoint.get("attention_k_eq_v"):
                kv_count = checkpoint.size("num_global_key_value_heads", default=kv_count)
    rotary = read_rotary(checkpoint, size, NEOX, "sliding_attention" if slides else "full_attention")
    return Heads(checkpoint.size("num_attention_heads"), kv_count, size, rotary)
