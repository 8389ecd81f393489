"""Reads a rotary embedding from a transformers config, in the old spelling (`rope_scaling`) or the new one."""

import math
from collections.abc import Mapping
from typing import Any

from tilewave.errors import InvalidTypeError, InvalidValueError, TilewaveError, UnsupportedError
from tilewave.runtime.arguments import number

Fields = dict[str, Any]

# What transformers assumes where a config.json is silent.
_DEFAULT_SECTIONS = {"qwen2_vl": [16, 24, 24], "qwen2_5_vl": [16, 24, 24], "qwen3_vl": [24, 20, 20]}
_DEFAULT_SECTIONS["qwen3_vl_moe"] = _DEFAULT_SECTIONS["qwen3_vl"]
_GEMMA4_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_DEFAULTS: dict[str, Fields] = {
    "gemma3": {"head_dim": 256, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    "gemma4": {"head_dim": 256, "global_head_dim": 512, "rope_parameters": _GEMMA4_ROPES},
    "gpt_oss": {"rope_theta": 1.5e5},
    "mixtral": {"rope_theta": 1e6},
    "glm4_moe": {"partial_rotary_factor": 0.5},
    **{name: {"partial_rotary_factor": 0.25} for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe")},
    **{name: {"rope_interleave": True} for name in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "mistral4")},
    **{name: {"rope_interleave": True} for name in ("cohere", "cohere2", "glm", "glm4")},
}
STILL = 1e30  # a frequency's divisor that keeps its pair from turning
_INTERLEAVED_AXES = ("qwen3_vl", "qwen3_5", "qwen3_omni")
_NUMBERS = (
    *("rope_theta", "factor", "attention_factor", "partial_rotary_factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
)


def fields_from_config(config: Any, seq_len: int | None, layer_type: str | None) -> Fields:
    """The arguments of `Rope` for a config."""
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        raise InvalidTypeError(f"config is {type(config).__name__}; it must be a transformers config or a dict")
    try:
        return _fields({**values, **(values.get("text_config") or {})}, seq_len or 0, layer_type)
    except TilewaveError:
        raise
    except KeyError as error:
        raise InvalidValueError(f"config lacks {error}, which its rotary embedding needs") from None
    except (TypeError, ValueError, ZeroDivisionError, AttributeError) as error:
        raise InvalidValueError(f"config has a rotary embedding setting that cannot be used: {error}") from None


def _fields(config: Fields, seq_len: int, layer_type: str | None) -> Fields:
    config = {key: value for key, value in config.items() if value is not None}
    config = _DEFAULTS.get(config.get("model_type", "").removesuffix("_text"), {}) | config
    rope = _parameters(config, layer_type)
    head_size: Any = config.get("qk_rope_head_dim") or _own_head_size(config, layer_type) or config.get("head_dim")
    head_size = head_size or config["hidden_size"] // config["num_attention_heads"]
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", config.get("rotary_pct", 1.0)))
    dims = config.get("qk_rope_head_dim") or int(head_size * share)
    base: Any = rope.get("rope_theta", config.get("rope_theta", config.get("rotary_emb_base", 10000.0)))
    fields = {"dims": dims, "base": base} | _pairing(config, rope)

    kind = rope.get("rope_type", rope.get("type", "default"))
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    if kind in ("default", "mrope"):
        return fields
    if kind == "proportional":  # the whole head's frequencies, of which only the highest are used
        factors = [1.0] * (dims // 2) + [STILL] * (head_size // 2 - dims // 2)
        return fields | {"dims": head_size, "freq_factors": factors, "freq_scale": 1 / rope.get("factor", 1.0)}
    if kind == "linear":
        return fields | {"freq_scale": 1 / rope["factor"]}
    if kind == "dynamic":
        stretch = 1 + rope["factor"] * max(seq_len / config["max_position_embeddings"] - 1, 0)
        return fields | {"base": base * stretch ** (dims / (dims - 2))}
    if kind not in ("llama3", "yarn", "longrope", "su"):
        raise UnsupportedError(
            f"config has rope_type {kind!r}; default, linear, dynamic, llama3, yarn, longrope, proportional and mrope "
            "are supported"
        )
    original = original or config["max_position_embeddings"]
    factor = rope.get("factor") or config["max_position_embeddings"] / original
    if kind == "llama3":
        return fields | {"freq_factors": [_llama3(rope, original, base ** (-i / dims)) for i in range(0, dims, 2)]}
    if kind == "yarn" and "long_factor" not in rope:  # early Phi-3 configs say "yarn" for longrope
        return fields | yarn_fields(rope, original, factor)
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    factors = rope["long_factor" if seq_len > original else "short_factor"]
    return fields | {"freq_factors": factors, "attn_factor": rope.get("attention_factor", gain)}


def _own_head_size(config: Fields, layer_type: str | None) -> int | None:
    """That of one type of layer, where it is not the model's."""
    if "per_layer_config" not in config:
        return config.get("global_head_dim") if layer_type == "full_attention" else None
    layers = {int(index): overrides for index, overrides in config["per_layer_config"].items()}
    kinds = config.get("layer_types", ())
    return layers.get(kinds.index(layer_type), {}).get("head_dim") if layer_type in kinds else None


def _parameters(config: Fields, layer_type: str | None) -> Fields:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    per_layer = {key: value for key, value in rope.items() if isinstance(value, Mapping)}
    if not per_layer and "rope_local_base_freq" in config:  # Gemma 3's old spelling
        per_layer = {"full_attention": rope, "sliding_attention": {"rope_theta": config["rope_local_base_freq"]}}
    if not per_layer and "partial_rotary_factors" in config:
        per_layer = _listed_by_layer(config, rope)
    if per_layer:
        if layer_type not in per_layer:
            raise InvalidValueError(f"layer_type is {layer_type!r}; this config needs one of {', '.join(per_layer)}")
        rope = per_layer[layer_type]
    rope = {key: value for key, value in rope.items() if value is not None}
    for key in rope.keys() & _NUMBERS:
        number(f"config's RoPE {key}", rope[key])
    return rope


def _listed_by_layer(config: Fields, scaling: Fields) -> Fields:
    """Step's spelling, as the settings for each type of layer."""
    kinds, bases, by_kind = config["layer_types"], config.get("rope_theta"), dict[str, Fields]()
    bases = bases if isinstance(bases, list) else [bases] * len(kinds)
    for kind, base, share in zip(kinds, bases, config["partial_rotary_factors"], strict=False):
        own = scaling if kind in (config.get("yarn_only_types") or kinds) else {}
        own = own | {"rope_theta": base, "partial_rotary_factor": share}
        if by_kind.setdefault(kind, own) != own:
            raise UnsupportedError(f"config has several rotary embeddings for its layers of type {kind!r}")
    return by_kind


def _pairing(config: Fields, rope: Fields) -> Fields:
    model = config.get("model_type", "")
    sections = rope.get("mrope_section") or _DEFAULT_SECTIONS.get(model.removesuffix("_text"))
    if sections:
        interleaved = rope.get("mrope_interleaved") or model.startswith(_INTERLEAVED_AXES)
        return {"mode": "imrope" if interleaved else "mrope", "sections": sections}
    return {"mode": "normal" if config.get("rope_interleave") else "neox"}


def _llama3(rope: Fields, original: int, frequency: float) -> float:
    """What divides a frequency: 1 if it turns often in the original context, `factor` if seldom, a blend between."""
    turns, low, high = original * frequency / (2 * math.pi), rope["low_freq_factor"], rope["high_freq_factor"]
    kept = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
    return 1 / (kept + (1 - kept) / rope["factor"])


def yarn_fields(rope: Fields, original: int, factor: float) -> Fields:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    gain = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    return {
        "freq_scale": 1 / factor,
        "ext_factor": 1.0,
        "attn_factor": rope.get("attention_factor", gain) / (1 + 0.1 * math.log(factor)),  # Rope multiplies this back
        "beta_fast": rope.get("beta_fast") or 32.0,
        "beta_slow": rope.get("beta_slow") or 1.0,
        "original_context": original,
        "round_ramp": rope.get("truncate", True),
    }
