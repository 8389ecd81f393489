"""Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with sparse attention and n-gram embeddings."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.errors import UnsupportedError
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache, CacheSpec, PagedKV, RecurrentState
from tilewave.layers.config import NEOX, Config, Heads, layer_types, pattern
from tilewave.layers.decoder import Decoder, Mixer
from tilewave.layers.experts import Mixture
from tilewave.layers.gated_delta import DeltaHeads, GatedDelta
from tilewave.layers.indexer import Indexer
from tilewave.layers.ngrams import NgramEmbeddings
from tilewave.layers.norm import Input
from tilewave.layers.streams import Output, StreamGates, stream_count
from tilewave.models import qwen3next
from tilewave.ops.norm import times_sigmoid
from tilewave.ops.sparse import sparse_attention

_GATES = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "model.hyper_connection_mixer",
}
_PARTS = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_PARTS |= {"inject": "block_inject_weight", "down_inject": "down_inject"}
_GGUF_NAMES = {
    **qwen3next.GGUF_NAMES,
    **{f"{gate}_{part}": f"{module}.{name}" for gate, module in _GATES.items() for part, name in _PARTS.items()},
    **{f"ple_{part}": f"ple.{part}" for part in ("conv1d", "norm_key", "norm_query", "norm_conv")},
    **{"ple_key": "ple.key_proj", "ple_value": "ple.value_proj", "per_layer_token_embd": "ngram_embedding"},
    **{f"indexer.{name}_norm.weight": f"self_attn.indexer.{name}_layernorm.weight" for name in "qk"},
    **{f"nextn.hc_head_{part}.weight": f"nextn.hc_head.{name}.weight" for part, name in _PARTS.items()},
    "indexer": "self_attn.indexer",
}


@dataclass(frozen=True)
class IndexedAttention(qwen3next.GatedAttention):
    indexer: Indexer

    @property
    def cache_spec(self) -> CacheSpec:
        heads = self.heads
        return PagedKV(heads.count, heads.kv_count, heads.size, heads.rotary, side_rows=self.indexer.side_rows)

    def store(self, x: Input, batch: Batch, cache: Cache) -> None:
        self.indexer.store(x, batch, cache, self.heads.rotary)
        super().store(x, batch, cache)

    def __call__(self, x: Input, batch: Batch, cache: Cache, residual: Tensor | None = None) -> Tensor:
        if cache.format.plain_attention:
            raise UnsupportedError("sparse attention has no unfused form; use -fa 1")
        if (slots := self.indexer(x, batch, cache, self.heads.rotary)) is None:
            return super().__call__(x, batch, cache, residual)
        both, k, v = self.project(x, 2 * self.heads.count, self.heads.kv_count, self.heads.kv_count)
        q = self.rotate_and_store(both[:, 0::2], k, v, batch, cache)
        out = cache.unrotated(sparse_attention(q.to(cache.format.dtype), cache.k, cache.v, slots).to(q.dtype))
        return self.output(times_sigmoid(out, both[:, 1::2]).flatten(1), residual=residual)


@dataclass(frozen=True)
class StreamsBlock:
    ngrams: NgramEmbeddings | None  # whose states follow the mixer's
    mixer_gates: StreamGates
    mixer: Mixer
    mlp_gates: StreamGates
    mlp: Mixture

    @property
    def cache_spec(self) -> CacheSpec:
        spec = self.mixer.cache_spec
        return (
            RecurrentState(spec.shapes + self.ngrams.state_shapes)
            if self.ngrams and isinstance(spec, RecurrentState)
            else spec
        )

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        if self.ngrams:
            x, cache = self.ngrams(x, batch, cache[2:]), cache[:2]
        x, mixed, shares = self.mixer_gates.read(x)
        x, mixed, shares = self.mlp_gates.read(x, Output(self.mixer(mixed, batch, cache), shares))
        return self.mlp_gates.write(x, Output(self.mlp(mixed), shares))


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf=_GGUF_NAMES, safetensors={"shared_expert": "shared_experts"})
    weights.skip("mtp")
    checkpoint.assumed = {"head_dim": 256, "output_gate_type": "sigmoid" if checkpoint.is_gguf else "silu"}
    checkpoint.expect("output_gate_type", "sigmoid", "silu")
    config, heads = Config.read(checkpoint, norms_from_zero=True), Heads.read(checkpoint, NEOX)
    delta_heads, streams = DeltaHeads.read(checkpoint, cycled=checkpoint.is_gguf), stream_count(weights)
    default = pattern(checkpoint, config, "attention.recurrent_layers", "full_attention_interval", period=4)
    sparse = "indexed_attention", "qwen_sparse_attention"  # transformers 5.17 saves the second
    recurrent = layer_types(checkpoint, config, "linear_attention", default, full=sparse)
    with checkpoint.reading_settings():
        with_ngrams = checkpoint.get("ple.layers") or [
            number - 1 for number in checkpoint.get("ple_layer_ids", default=[])
        ]
        if not all(recurrent[index] for index in with_ngrams):
            raise ValueError("only a layer of linear attention may have n-gram embeddings")

    def mixer(layer: WeightLoader, index: int) -> Mixer:
        if index < config.layers and recurrent[index]:
            return replace(
                GatedDelta.load(layer / "linear_attn", config, delta_heads), gating=checkpoint.get("output_gate_type")
            )
        dense = qwen3next.gated_attention(layer, config, heads)
        return IndexedAttention(**vars(dense), indexer=Indexer.load(layer / "self_attn.indexer", config, index))

    def block(layer: WeightLoader, index: int) -> StreamsBlock:
        return StreamsBlock(
            NgramEmbeddings.load(layer / "ple", config, weights) if index in with_ngrams else None,
            StreamGates.load(layer / "attn_hyper_connection", config),
            mixer(layer, index),
            StreamGates.load(layer / "mlp_hyper_connection", config),
            qwen3next.gated_mixture(layer, config),
        )

    last = StreamGates.load(weights / "model.hyper_connection_mixer", config, writes=False)
    return Decoder.load(
        weights, config, block, prologue=lambda x, _: x.repeat(1, streams), norm=lambda x: last.read(x)[1]
    )
