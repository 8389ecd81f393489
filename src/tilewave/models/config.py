"""The shape of a decoder, read from a transformers config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewave.errors import ModelError, TilewaveError
from tilewave.ops.rope import Rope
from tilewave.runtime.arguments import integer, positive

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
MAX_LAYERS = 1024


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int  # of the feed-forward network
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each layer, the keys that a query sees if that is limited
    epsilon: float
    trained_context: int
    tied_embeddings: bool
    qk_norm: bool
    source: Mapping[str, Any]
    fixed_rope: Rope | None = None  # where the source is no real config.json

    def rope(self, length: int) -> Rope:
        """The rotary embedding for a sequence that will reach `length` tokens."""
        return self.fixed_rope or Rope.from_config(self.source, seq_len=length)


def from_transformers(source: Mapping[str, Any]) -> Config:
    kind = source.get("model_type")
    if kind not in ARCHITECTURES:
        raise ModelError(f"the architecture is {kind!r}; tilewave's decoder runs {', '.join(ARCHITECTURES)}")
    if source.get("hidden_act", "silu") != "silu":
        raise ModelError(f"the activation is {source['hidden_act']!r}; tilewave runs 'silu'")

    def size(key: str, default: int | None = None, most: int = 2**31) -> int:
        return integer(key, source.get(key) or default, least=1, most=most)

    try:
        width, heads = size("hidden_size"), size("num_attention_heads")
        head_size = size("head_dim", 128 if kind == "qwen3" else width // heads)
        config = Config(
            vocabulary=size("vocab_size"),
            width=width,
            hidden=size("intermediate_size"),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_size=head_size,
            windows=_windows(source, size("num_hidden_layers", most=MAX_LAYERS)),
            epsilon=positive("rms_norm_eps", source.get("rms_norm_eps", 1e-6)),
            trained_context=_stretched(source, size("max_position_embeddings", 2048)),
            tied_embeddings=bool(source.get("tie_word_embeddings")),
            qk_norm=kind == "qwen3",
            source={**source, "head_dim": head_size},
        )
        config.rope(1)
    except (TilewaveError, TypeError, AttributeError) as error:
        raise ModelError(f"config.json: {error}") from None
    return config


def _windows(source: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    window = source.get("sliding_window", 4096)
    if source["model_type"] == "mistral":
        sliding = [True] * layers
    elif source["model_type"] == "llama" or not source.get("use_sliding_window"):
        sliding = [False] * layers
    elif source.get("layer_types"):
        sliding = [kind == "sliding_attention" for kind in source["layer_types"]]
    else:
        sliding = [layer >= source.get("max_window_layers", 28) for layer in range(layers)]
    if len(sliding) != layers:
        raise ModelError(f"layer_types has {len(sliding)} entries for {layers} layers")
    return tuple(integer("sliding_window", window, least=1) if slides and window else None for slides in sliding)


def _stretched(source: Mapping[str, Any], context: int) -> int:
    """Dynamic scaling and YaRN reach past `max_position_embeddings` where a config leaves that at its old value."""
    rope = source.get("rope_scaling") or source.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) not in ("dynamic", "yarn"):
        return context
    return max(context, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", context)))
