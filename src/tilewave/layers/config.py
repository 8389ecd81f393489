"""The sizes that decoders have in common."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Self

from tilewave.checkpoints.checkpoint import Checkpoint, GgufRope
from tilewave.layers.activations import Activation
from tilewave.layers.rotary import Rotary
from tilewave.ops.linear.problem import Gate
from tilewave.ops.rope import Rope
from tilewave.ops.rope.config import STILL
from tilewave.runtime.arguments import number

MAX_LAYERS = 1024
NEOX, NORMAL = GgufRope("neox"), GgufRope("normal")

_STILL = Rotary(lambda _: Rope(2, freq_factors=[STILL]))  # so the same kernel writes the KV cache
_ACTIVATIONS = {"gelu": ("gelu_pytorch_tanh", "gelu_new")}


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    layers: int
    prediction_layers: int  # after the others. They draft further tokens.
    epsilon: float
    norm_offset: float  # added to the norms' weights
    gate: Activation
    trained_context: int
    tied_embeddings: bool
    has_experts: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint, *, gate: Gate | None = "silu", norms_from_zero: bool = False) -> Self:
        """With `norms_from_zero`, safetensors hold the norms' weights less 1. A model with no `gate` has no `Mlp`."""
        if gate:
            key = "hidden_activation" if gate == "gelu" else "hidden_act"
            checkpoint.expect(key, *_ACTIVATIONS.get(gate, ("silu", "swish")))
        layers = checkpoint.size("num_hidden_layers", most=MAX_LAYERS)
        predicting = checkpoint.size("num_nextn_predict_layers", "nextn_predict_layers", default=0, most=layers - 1)
        with checkpoint.reading_settings():
            return cls(
                vocab_size=checkpoint.size("vocab_size"),
                hidden_size=checkpoint.size("hidden_size"),
                layers=layers - predicting if checkpoint.is_gguf else layers,
                prediction_layers=predicting,
                epsilon=checkpoint.factor("rms_norm_eps", default=1e-6),
                norm_offset=float(norms_from_zero and not checkpoint.is_gguf),
                gate=gate or "silu",
                trained_context=_trained_context(checkpoint),
                tied_embeddings=bool(checkpoint.get("tie_word_embeddings")),
                has_experts=bool(checkpoint.get("num_local_experts", "num_experts", "n_routed_experts")),
            )


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int
    rotary: Rotary

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, gguf_rope: GgufRope, layer_type: str | None = None, *, layer: int | None = None
    ) -> Self:
        """With a `layer`, the file may list each layer's counts."""
        count = checkpoint.size("num_attention_heads", layer=layer)
        size = checkpoint.size("head_dim", default=checkpoint.size("hidden_size") // count)
        kv_count = checkpoint.size("num_key_value_heads", default=count, layer=layer)
        return cls(count, kv_count, size, read_rotary(checkpoint, size, gguf_rope, layer_type))

    def without_rope(self) -> Self:
        return replace(self, rotary=_STILL)


def read_rotary(checkpoint: Checkpoint, size: int, gguf_rope: GgufRope, layer_type: str | None = None) -> Rotary:
    with checkpoint.reading_settings():
        return Rotary(lru_cache(maxsize=64)(partial(checkpoint.rope, size, gguf=gguf_rope, layer_type=layer_type)))


def rope_settings(checkpoint: Checkpoint) -> dict[str, float]:
    """Those of config.json."""
    return checkpoint.settings.get("rope_scaling") or checkpoint.settings.get("rope_parameters") or {}


def _trained_context(checkpoint: Checkpoint) -> int:
    """Dynamic scaling and YaRN reach past `max_position_embeddings` where a config leaves that at its old value."""
    context, rope = checkpoint.size("max_position_embeddings", default=2048), rope_settings(checkpoint)
    if str(rope.get("rope_type", rope.get("type"))) not in ("dynamic", "yarn"):
        return context
    factor = number("factor", rope.get("factor") or 1)
    original = number("original_max_position_embeddings", rope.get("original_max_position_embeddings") or context)
    return max(context, int(factor * original))


def layer_types(
    checkpoint: Checkpoint, config: Config, other: str, default: list[bool], *, full: tuple[str, ...] = ()
) -> list[bool]:
    """Whether each layer is of the type `other`, and not full attention: by `layer_types`, or else the `default`.

    `full` has the architecture's own names for full attention.
    """
    with checkpoint.reading_settings():
        kinds = checkpoint.get("layer_types") or [other if is_other else "full_attention" for is_other in default]
        if len(kinds) != config.layers:
            raise ValueError(f"layer_types has {len(kinds)} entries for {config.layers} layers")
        if unknown := [kind for kind in kinds if kind not in (other, "full_attention", *full)]:
            raise ValueError(f"layer_types has {unknown[0]!r:.40}; tilewave runs {other} and full_attention")
        return [kind == other for kind in kinds]


def without_attention(checkpoint: Checkpoint, config: Config, *others: str) -> list[bool]:
    """Whether each layer is of one of those types. A GGUF file gives such a layer no KV heads."""
    layers = range(config.layers)
    if checkpoint.is_gguf:
        return [not checkpoint.size("num_key_value_heads", default=0, layer=index) for index in layers]
    with checkpoint.reading_settings():
        kinds = checkpoint.get("layer_types", default=[])
        if len(kinds) != config.layers or {*kinds} - {*others, "attention", "full_attention"}:
            raise ValueError(f"layer_types must have {others[0]} or full_attention for each of {config.layers} layers")
        return [kind in others for kind in kinds]


def pattern(checkpoint: Checkpoint, config: Config, *keys: str, period: int) -> list[bool]:
    """A flag for each layer. The file may list them, or give a period, whose last layer is the one that has none."""
    if isinstance(listed := checkpoint.get(*keys), list):
        return [bool(flag) for flag in listed[: config.layers]]
    period = checkpoint.size(*keys, default=period)
    return [(layer + 1) % period > 0 for layer in range(config.layers)]


def sliding_windows(checkpoint: Checkpoint, config: Config, default: list[bool]) -> list[int | None]:
    """The keys that each layer's queries see, if that is limited."""
    if not checkpoint.settings.get("sliding_window", True):
        return [None] * config.layers
    window = checkpoint.size("sliding_window", "attention.sliding_window", default=4096)
    return [window if slides else None for slides in layer_types(checkpoint, config, "sliding_attention", default)]
