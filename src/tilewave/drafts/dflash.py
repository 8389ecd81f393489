"""DFlash: one pass over the last token and some mask tokens drafts them all.

Its keys and values for the context come straight from some of the target's layers.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.gguf import GgufCheckpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.errors import ModelError
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache
from tilewave.layers.config import NEOX, Config, Heads, pattern, sliding_windows
from tilewave.layers.decoder import Block, Decoder
from tilewave.layers.draft import DraftNetwork, Guesses, first_rope_positions, first_tokens, starts_of
from tilewave.layers.linear import Linear
from tilewave.layers.norm import RmsNorm
from tilewave.ops.attention import attention, paged_attention
from tilewave.ops.merge import merge_attention

_MOST_BLOCK = 64


def is_dflash(checkpoint: Checkpoint) -> bool:
    return checkpoint.settings.get("model_type") == "dflash" or "dflash_config" in checkpoint.settings


class DFlash(DraftNetwork):
    def __init__(self, weights: WeightLoader, target: Decoder) -> None:
        checkpoint = weights.checkpoint
        weights.rename(gguf={"enc.output_norm.weight": "hidden_norm.weight"})
        checkpoint.settings = {"vocab_size": target.config.vocab_size, **checkpoint.settings}
        config, heads = Config.read(checkpoint), Heads.read(checkpoint, NEOX)
        self._size = checkpoint.size("block_size", most=_MOST_BLOCK)
        self._mask_token, self.tapped_layers, is_causal = _settings(checkpoint)
        fits = all(0 < layer <= len(target.blocks) for layer in self.tapped_layers)
        if not fits or (config.hidden_size, config.vocab_size) != (target.config.hidden_size, target.config.vocab_size):
            raise ModelError(f"{checkpoint.description} is a draft for another model")
        has_pattern = checkpoint.get("attention.sliding_window_pattern") is not None
        slides = pattern(checkpoint, config, "attention.sliding_window_pattern", period=1) if has_pattern else None
        self._windows = sliding_windows(checkpoint, config, slides or [False] * config.layers)
        if any(window and window <= self._size for window in self._windows):
            raise ModelError(f"{checkpoint.description} has a window that is no longer than its block")
        self._causal = [bool(window) if is_causal is None else is_causal for window in self._windows]
        inner = weights / "model" if weights.has("model.norm.weight") else weights
        layers = [inner / "layers" / index for index in range(config.layers)]
        self._mixers = [Attention.load(layer / "self_attn", config, heads, qk_norm=True) for layer in layers]
        self._blocks = [Block.load(layer, config, mixer) for layer, mixer in zip(layers, self._mixers, strict=True)]
        self._fusion = Linear.load(weights, {"fc": config.hidden_size}, len(self.tapped_layers) * config.hidden_size)
        self._context_norm, self._norm = (
            RmsNorm.load(weights / "hidden_norm", config),
            RmsNorm.load(inner / "norm", config),
        )
        self._target, self.head, self.width, self.block_tokens = target, target.head, config.hidden_size, self._size - 1
        self.cache_specs = [mixer.cache_spec for mixer in self._mixers]

    def follow(self, batch: Batch, hidden: Tensor, carried: Tensor, caches: list[Any]) -> None:
        context = self._fusion(torch.cat([batch.carried[f"input of layer {layer}"] for layer in self.tapped_layers], 1))
        for mixer, cache in zip(self._mixers, caches, strict=True):
            mixer.store(self._context_norm(context), batch, cache)

    def guesses(self, batch: Batch, carried: Tensor, caches: list[Any]) -> Guesses:
        starts, size = starts_of(batch), self._size
        offsets = torch.arange(size, dtype=torch.int32, device=starts.device)
        first = first_tokens(batch)
        x = self._target.embed(torch.where(offsets == 0, first[:, None], self._mask_token).flatten())
        bounds = torch.arange(0, len(x) + 1, size, dtype=torch.int32, device=starts.device)
        positions, turned = ((first[:, None] + offsets).flatten() for first in (starts, first_rope_positions(batch)))
        blocks = replace(batch, positions=positions, rope_positions=turned, seq_lens=starts, cu_seqlens=bounds)
        for index, (block, cache) in enumerate(zip(self._blocks, caches, strict=True)):
            x = self._mixers[index].output(self._attend(index, x, blocks, cache), residual=x)
            x = block.mlp(block.mlp_norm(x), residual=x)
        for depth in range(1, size):
            yield self._norm(x[depth::size].contiguous())

    def _attend(self, index: int, x: Tensor, blocks: Batch, cache: Cache) -> Tensor:
        """The context is in the KV cache, and the block's own keys are not."""
        mixer, window = self._mixers[index], self._windows[index]
        q, k, v = mixer.project(self._blocks[index].mixer_norm(x), mixer.heads.count, *[mixer.heads.kv_count] * 2)
        q, k = mixer.rotate(q, mixer.q_norm, blocks, cache), mixer.rotate(k, mixer.k_norm, blocks, cache)
        q, k, v = (
            part.to(cache.format.dtype) for part in (q, k, v if cache.v_hadamard is None else v @ cache.v_hadamard)
        )
        context = paged_attention(
            q, cache.k, cache.v, cache.pages(blocks).block_table, blocks.seq_lens, blocks.cu_seqlens,
            max_q_len=self._size,
            causal=False,
            window=(window - 1 - self._size if window else -1, -1),  # the queries lie a block beyond the last key
            return_lse=True,
        )  # fmt: skip
        by_sequence = (part.unflatten(0, (-1, self._size)) for part in (q, k, v))
        out, lse = attention(*by_sequence, causal=self._causal[index], return_lse=True)
        merged = merge_attention([context[0], out.flatten(0, 1)], [context[1], lse.flatten(0, 1)])[0]
        return (merged.to(x.dtype) if cache.v_hadamard is None else merged.to(x.dtype) @ cache.v_hadamard).flatten(1)


def _settings(checkpoint: Checkpoint) -> tuple[int, tuple[int, ...], bool | None]:
    """The mask token, the target's layers whose inputs it reads, and whether a block is causal if the file says."""
    with checkpoint.reading_settings():
        if isinstance(checkpoint, GgufCheckpoint):
            mask, layers = checkpoint.metadata["tokenizer.ggml.mask_token_id"], checkpoint.key("target_layers")
            return int(mask), tuple(map(int, layers)), bool(checkpoint.key("attention.causal"))
        given = checkpoint.settings["dflash_config"]
        layers = tuple(int(layer) + 1 for layer in given["target_layer_ids"])
        return int(given["mask_token_id"]), layers, checkpoint.settings.get("is_causal")
