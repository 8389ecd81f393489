"""DeepSeek-V4: compressed attention on several residual streams. The first layers choose their experts by the token."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.activations import Limited
from tilewave.layers.batch import Batch
from tilewave.layers.cache import CacheSpec
from tilewave.layers.compressed_attention import CompressedAttention, CompressedHeads
from tilewave.layers.config import NORMAL, Config, rope_settings
from tilewave.layers.decoder import Decoder
from tilewave.layers.draft import select_rows
from tilewave.layers.experts import Experts, Mixture, Router, read_routing
from tilewave.layers.hyper_connections import HyperConnection
from tilewave.layers.mlp import Mlp
from tilewave.layers.norm import RmsNorm
from tilewave.layers.rotary import of_last_channels
from tilewave.layers.streams import stream_count
from tilewave.ops.rope import Rope
from tilewave.ops.top_keys.problem import MAX_COUNT, MAX_HEAD_SIZE

_CONNECTIONS = {
    f"hc_{kind}_{part}": f"hc_{kind}.{part}" for kind in ("attn", "ffn") for part in ("fn", "base", "scale")
}
_HEAD = {f"hc_head_{part}": f"model.hc_head.{part}" for part in ("fn", "base", "scale")}
_NAMES = {
    **{"^embed": "model.embed_tokens", "^head": "lm_head", "^norm": "model.norm", "^layers": "model.layers"},
    **{"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "ffn": "mlp"},
    **{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj", "gate.bias": "gate.e_score_correction_bias"},
    **_CONNECTIONS,
    **_HEAD,
}
_IN_ATTENTION = {"q_a": "wq_a", "q_b": "wq_b", "kv": "wkv", "output_a": "wo_a", "output_b": "wo_b"}
_IN_ATTENTION |= {"q_a_norm": "q_norm", "kv_a_norm": "kv_norm", "sinks.weight": "attn_sink"}
_GGUF_NAMES = {
    **{f"attn_{name}": f"attn.{own}" for name, own in _IN_ATTENTION.items()},
    **{
        f"{name}_compressor_{part}": f"{module}.compressor.{own}"
        for name, module in (("attn", "attn"), ("indexer", "attn.indexer"))
        for part, own in (("kv", "wkv"), ("gate", "wgate"), ("norm", "norm"), ("ape.weight", "ape"))
    },
    "indexer.proj.weight": "attn.indexer.weights_proj.weight",
    "indexer.attn_q_b.weight": "attn.indexer.wq_b.weight",
    "ffn_gate_tid2eid.weight": "mlp.gate.tid2eid",
    **{f"{name}.weight": own for name, own in _CONNECTIONS.items()},
    **{f"{name.replace('hc_head', 'output_hc')}.weight": own for name, own in _HEAD.items()},
}
_SQRT_SOFTPLUS = 4  # GGUF's `expert_gating_func`


@dataclass(frozen=True)
class StreamsBlock:
    mixer_connection: HyperConnection
    mixer_norm: RmsNorm
    mixer: CompressedAttention
    mlp_connection: HyperConnection
    mlp_norm: RmsNorm
    mlp: Mixture
    experts_of_tokens: Tensor | None  # [vocabulary, chosen]

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        x, write = self.mixer_connection.read(x)
        x, write = self.mlp_connection.read(write(self.mixer(self.mixer_norm.apply(x), batch, cache)))
        if self.experts_of_tokens is None:
            return write(self.mlp(self.mlp_norm(x)))
        assert self.mlp.shared
        x, experts, router = self.mlp_norm.apply(x), select_rows(self.experts_of_tokens, batch.tokens), self.mlp.router
        scores = softplus((x @ router.weight.T).float()).sqrt().gather(1, experts.long())
        shares = scores * (router.routing.scale / (scores.sum(1, keepdim=True) + 1e-20))
        return write(self.mlp.experts(x, experts, shares, None, self.mlp.shared(x)))


def build(weights: WeightLoader) -> Decoder:
    checkpoint, size = weights.checkpoint, weights.checkpoint.size
    weights.rename(gguf=_GGUF_NAMES, safetensors=_NAMES)
    weights.skip("mtp")
    expected = {"scoring_func": "sqrtsoftplus", "expert_gating_func": _SQRT_SOFTPLUS, "num_key_value_heads": 1}
    for key, value in (expected | {"norm_topk_prob": True, "expert_weights_norm": True}).items():
        checkpoint.expect(key, value)
    config, heads, streams = Config.read(checkpoint), _heads(checkpoint), stream_count(weights)
    scale = checkpoint.factor("routed_scaling_factor", "expert_weights_scale", default=1.5)
    routing = replace(read_routing(checkpoint), scoring="sqrtsoftplus", scale=scale)
    shared_size = size("n_shared_experts", "expert_shared_count", default=1) * size("moe_intermediate_size")
    hashed_layers = checkpoint.get("num_hash_layers", "hash_layer_count", default=3)
    rotaries = [
        (of_last_channels(spec, heads.size), of_last_channels(spec, heads.index_size)) for spec in _ropes(checkpoint)
    ]

    def limited(index: int, *keys: str) -> Config:
        limit = checkpoint.get("swiglu_limit", *keys, "swiglu_clamp_exp", default=10.0)
        limit = float(limit[index] if isinstance(limit, list) else limit)
        return replace(config, gate=Limited(limit, is_before_silu=True)) if limit else config

    def block(layer: WeightLoader, index: int) -> StreamsBlock:
        with checkpoint.reading_settings():
            ratio = checkpoint.get("compress_ratios", "attention.compress_ratios")[index]
            if ratio not in (0, 4, 128):
                raise ValueError(f"compress_ratios has {ratio!r:.40}; tilewave runs 0, 4 and 128")
            of_experts, of_shared, is_hashed = (
                limited(index),
                limited(index, "swiglu_clamp_shexp"),
                index < hashed_layers,
            )
        mlp, by_token = layer / "mlp", None
        if is_hashed:
            by_token = mlp.indices("gate.tid2eid", config.vocab_size, routing.chosen, below=routing.experts)
        return StreamsBlock(
            HyperConnection.load(layer / "hc_attn", config),
            RmsNorm.load(layer / "input_layernorm", config),
            CompressedAttention.load(layer / "attn", config, heads, ratio, rotaries[bool(ratio)]),
            HyperConnection.load(layer / "hc_ffn", config),
            RmsNorm.load(layer / "post_attention_layernorm", config),
            Mixture(
                Router.load(mlp, config, routing),
                Experts.load(mlp / "experts", of_experts, routing.experts),
                Mlp.load(mlp / "shared_experts", of_shared, shared_size),
            ),
            by_token,
        )

    last, norm = (
        HyperConnection.load(weights / "model.hc_head", config, writes=False),
        RmsNorm.load(weights / "model.norm", config),
    )
    return Decoder.load(
        weights, config, block,
        prologue=lambda x, _: x.repeat(1, streams), norm=lambda x: norm(last.collapse(x)), predicts=False,
    )  # fmt: skip


def _heads(checkpoint: Checkpoint) -> CompressedHeads:
    size = checkpoint.size
    return CompressedHeads(
        size("num_attention_heads"),
        size("head_dim"),
        size("q_lora_rank", "attention.q_lora_rank"),
        size("sliding_window", "attention.sliding_window"),
        size("o_groups", "attention.output_group_count"),
        size("o_lora_rank", "attention.output_lora_rank"),
        size("index_n_heads", "attention.indexer.head_count"),
        size("index_head_dim", "attention.indexer.key_length", most=MAX_HEAD_SIZE),
        size("index_topk", "attention.indexer.top_k", most=MAX_COUNT),
    )


def _ropes(checkpoint: Checkpoint) -> tuple[Rope, Rope]:
    """Of the layers with only a window, and of the others. Only those are scaled, and with no gain."""
    dims = checkpoint.size("qk_rope_head_dim", "rope.dimension_count", default=64)
    base = checkpoint.factor("compress_rope_theta", "attention.compress_rope_freq_base", default=160000.0)
    with checkpoint.reading_settings():
        if "compress" in rope_settings(checkpoint):
            raise ValueError("it has transformers' own layout; tilewave reads the one that DeepSeek publishes")
        scaled = checkpoint.rope(dims, 1, NORMAL, None)
        return Rope(dims, base=scaled.base), replace(scaled, base=base)
