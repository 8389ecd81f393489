"""Gemma 3: a norm before and after each part of a block, and five sliding layers to each global one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.config import NEOX, Config, Heads, pattern, sliding_windows
from tilewave.layers.decoder import Block, Decoder, FeedForward, Mixer
from tilewave.layers.mlp import Mlp
from tilewave.layers.norm import RmsNorm

GGUF_NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_ROPE = NEOX._replace(base=1e6)
# The larger models' config.json leave these out.
DEFAULTS = {
    **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    **{"max_position_embeddings": 131072, "tie_word_embeddings": True},
}


@dataclass(frozen=True)
class SandwichBlock(Block):
    after_mixer: RmsNorm
    after_mlp: RmsNorm
    scale: Tensor | None = None  # of the block's result

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, mixer: Mixer, mlp: FeedForward | None = None) -> Self:
        names = ("input", "pre_feedforward", "post_attention", "post_feedforward")
        first, second, *after = (RmsNorm.load(weights / f"{name}_layernorm", config) for name in names)
        return cls(first, mixer, second, mlp or Mlp.load(weights / "mlp", config), after[0], after[1])

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        x = self.after_mixer.apply(self.mixer(self.mixer_norm(x), batch, cache), residual=x)
        return self.after_mlp.apply(self.mlp(self.mlp_norm(x)), residual=x, scale=self.scale)


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf=GGUF_NAMES)
    checkpoint.assumed = DEFAULTS
    checkpoint.expect("use_bidirectional_attention", False)
    config = Config.read(checkpoint, gate="gelu", norms_from_zero=True)
    windows = layer_windows(checkpoint, config)
    if checkpoint.is_gguf and not checkpoint.get("attention.sliding_window"):  # as in Rnj-1
        windows = [None] * config.layers
    sliding, full = (Heads.read(checkpoint, _ROPE, kind) for kind in ("sliding_attention", "full_attention"))
    # No key of a GGUF file holds this. Only the 27B model, of 62 layers, has another value than the head size.
    in_gguf = config.hidden_size / full.count if config.layers == 62 else full.size
    scale = checkpoint.factor("query_pre_attn_scalar", default=in_gguf if checkpoint.is_gguf else 256) ** -0.5

    def block(layer: WeightLoader, index: int) -> SandwichBlock:
        heads = sliding if windows[index] else full
        attention = Attention.load(layer / "self_attn", config, heads, window=windows[index], scale=scale, qk_norm=True)
        return SandwichBlock.load(layer, config, attention)

    gain = config.hidden_size**0.5
    return Decoder.load(
        weights, config, block, prologue=lambda x, batch: batch.with_images(x * gain), epilogue=soft_cap(checkpoint)
    )


def layer_windows(checkpoint: Checkpoint, config: Config) -> list[int | None]:
    default = pattern(checkpoint, config, "sliding_window_pattern", "attention.sliding_window_pattern", period=6)
    return sliding_windows(checkpoint, config, default)


def soft_cap(checkpoint: Checkpoint) -> Callable[[Tensor], Tensor] | None:
    cap = checkpoint.factor("final_logit_softcapping", default=0.0)
    return (lambda logits: logits.float().div_(cap).tanh_().mul_(cap)) if cap else None
