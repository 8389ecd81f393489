"""Muse Glimmer: Gemma's norms around each part, gated attention, and RoPE only in the sliding layers."""

from dataclasses import replace

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.config import NORMAL, Config, Heads, pattern, sliding_windows
from tilewave.layers.decoder import Decoder
from tilewave.layers.norm import RmsNorm
from tilewave.models.gemma3 import GGUF_NAMES, SandwichBlock, soft_cap
from tilewave.ops.norm import rms_norm


def build(weights: WeightLoader) -> Decoder:
    checkpoint, is_gguf = weights.checkpoint, weights.checkpoint.is_gguf
    weights.rename(gguf=GGUF_NAMES | {"attn_gate": "self_attn.gate_proj"})
    checkpoint.expect("hidden_activation", "silu")
    checkpoint.assumed = {"rms_norm_eps": 1e-5, "head_dim": 128, "sliding_window": 2048}
    config, heads = Config.read(checkpoint, norms_from_zero=True), Heads.read(checkpoint, NORMAL)
    if checkpoint.get("rope.freq_base_swa"):
        heads = Heads.read(checkpoint, NORMAL, "sliding_attention")
    windows = sliding_windows(
        checkpoint, config, pattern(checkpoint, config, "attention.sliding_window_pattern", period=4)
    )
    with checkpoint.reading_settings():
        turns = [checkpoint.get("layer_rope_theta", default=windows)[index] for index in range(config.layers)]
    # A GGUF file has this factor in the weights of Q's norm. Safetensors have no such weights.
    scale = checkpoint.factor("qk_scale_factor", default=1.0 if is_gguf else 3.87) / heads.size**0.5
    bare_norm = RmsNorm(torch.ones(heads.size, dtype=weights.dtype, device=weights.device), config.epsilon)
    epsilon = checkpoint.factor("post_norm_eps", default=1e-8)

    def block(layer: WeightLoader, index: int) -> SandwichBlock:
        part, own_heads = layer / "self_attn", heads if turns[index] else heads.without_rope()
        attention = Attention.load(part, config, own_heads, window=windows[index], scale=scale, qk_norm=is_gguf)
        attention = attention if is_gguf else replace(attention, q_norm=bare_norm, k_norm=bare_norm)
        loaded = SandwichBlock.load(
            layer, config, attention.with_gate(part, config, "gate_proj", heads.count * heads.size)
        )
        after = (replace(norm, epsilon=epsilon) for norm in (loaded.after_mixer, loaded.after_mlp))
        return replace(loaded, after_mixer=next(after), after_mlp=next(after))

    gain, cap = checkpoint.factor("output_multiplier", "logit_scale", default=26**-0.5), soft_cap(checkpoint)

    def epilogue(logits: Tensor) -> Tensor:
        return cap(logits * gain) if cap else logits * gain

    norm = RmsNorm.load(weights / "model.norm", replace(config, norm_offset=0.0))
    return Decoder.load(
        weights, config, block, prologue=lambda x, _: rms_norm(x, None, config.epsilon), norm=norm, epilogue=epilogue
    )
