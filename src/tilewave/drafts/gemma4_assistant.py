"""Gemma 4's assistant: a few layers with only queries, which read the target's KV cache."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewave.checkpoints.safetensors import SafetensorsCheckpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.errors import ModelError
from tilewave.layers.batch import Batch
from tilewave.layers.cache import PagedKV
from tilewave.layers.config import Config
from tilewave.layers.decoder import Decoder
from tilewave.layers.draft import DraftNetwork, Guesses, first_tokens, starts_of
from tilewave.layers.linear import Linear
from tilewave.layers.mlp import Mlp
from tilewave.layers.norm import RmsNorm
from tilewave.models import gemma4
from tilewave.models.gemma3 import DEFAULTS, SandwichBlock, layer_windows

MODEL_TYPES = ("gemma4-assistant", "gemma4_assistant", "gemma4_unified_assistant")

_GGUF_NAMES = gemma4.GGUF_NAMES | {
    f"nextn.{name}_projection.weight": f"{name}_projection.weight" for name in ("pre", "post")
}


class Gemma4Assistant(DraftNetwork):
    """All depths share the position of the first token that is verified, and see only the rows before it."""

    def __init__(self, weights: WeightLoader, target: Decoder) -> None:
        checkpoint = weights.checkpoint
        if isinstance(checkpoint, SafetensorsCheckpoint):
            checkpoint.keep_text_part("gemma4_text")
        weights.rename(gguf=_GGUF_NAMES)
        weights.skip("masked_embedding")  # a shortlist of the vocabulary
        checkpoint.assumed = DEFAULTS | {"sliding_window": 512}
        checkpoint.settings = {**checkpoint.settings, "num_nextn_predict_layers": 0}  # GGUF calls all its layers so
        config, outer = Config.read(checkpoint, gate="gelu"), target.config.hidden_size
        if config.vocab_size != target.config.vocab_size or not isinstance(target.norm, RmsNorm):
            raise ModelError(f"{checkpoint.description} is the assistant of another model")
        self._target, self._target_norm = target, target.norm
        windows = layer_windows(checkpoint, config)
        self._blocks = [
            self._block(weights / "model.layers" / n, config, n, window) for n, window in enumerate(windows)
        ]
        self._norm = RmsNorm.load(weights / "model.norm", config)
        self._before = Linear.load(weights, {"pre_projection": config.hidden_size}, 2 * outer)
        self._after = Linear.load(weights, {"post_projection": outer}, config.hidden_size)
        self.head = Linear.load(weights, {"model.embed_tokens": config.vocab_size}, config.hidden_size)
        self.cache_specs = [block.cache_spec for block in self._blocks]
        self.width, self.carried_size = config.hidden_size, outer

    def follow(self, batch: Batch, hidden: Tensor, carried: Tensor, caches: list[Any]) -> Tensor:
        return self._target_norm.apply(hidden)

    def guesses(self, batch: Batch, carried: Tensor, caches: list[Any]) -> Guesses:
        starts, tokens = starts_of(batch), first_tokens(batch)
        single = replace(
            batch,
            positions=starts,
            rope_positions=starts,
            seq_lens=starts,
            cu_seqlens=None,
            max_query_len=1,
            schedules={},
        )
        while True:
            x = self._before(torch.cat([self._target.embed(tokens) * self.carried_size**0.5, carried], 1))
            for block, cache in zip(self._blocks, caches, strict=True):
                x = block(x, single, cache)
            tokens = yield self._norm(x)
            carried = self._after(self._norm(x))

    def _block(self, weights: WeightLoader, config: Config, index: int, window: int | None) -> SandwichBlock:
        """It reads the target's last layer of its type. The query's own place in a window holds no key."""
        specs = enumerate(self._target.cache_specs)
        owners = {spec.window: (layer, spec) for layer, spec in specs if isinstance(spec, PagedKV)}
        source, spec = owners.get(window, (0, None))
        attention = gemma4.load_attention(weights / "self_attn", config, index, window and window - 1, source)
        if spec is None or (spec.head_size, spec.kv_heads) != (attention.heads.size, attention.heads.kv_count):
            raise ModelError(f"{weights.checkpoint.description} is the assistant of another model")
        block = SandwichBlock.load(weights, config, attention, Mlp.load(weights / "mlp", config))
        has_scale = weights.has("layer_scalar")
        return replace(block, scale=weights.tensor("layer_scalar", 1, dtype=torch.float32) if has_scale else None)
