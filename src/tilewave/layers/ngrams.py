"""Embeddings of the n-grams that end at each token, found by hashing, and gated into several residual streams."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count, takewhile
from typing import Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.errors import ModelError
from tilewave.layers.batch import Batch
from tilewave.layers.config import Config
from tilewave.layers.gated_delta import load_taps
from tilewave.layers.linear import Linear
from tilewave.layers.mapped_table import MappedTable
from tilewave.layers.norm import RmsNorm
from tilewave.layers.streams import load_stream_norm, stream_count
from tilewave.ops.convolve import convolve
from tilewave.ops.convolve.problem import MAX_WIDTH

_CONSTANTS = {  # GGUF's keys, and the tensors of safetensors
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
    "ple.head_offsets": "ngram_heads_offsets",
}


@dataclass(frozen=True)
class Hashes:
    """Each length of n-gram from 2 up has several heads. A head's row is its offset plus the hash modulo its size."""

    end_token: int  # which begins the n-grams afresh, and stands for any token before that
    shifts: Tensor  # taps that give channel i the token i places back
    multipliers: Tensor  # for each of those
    sizes: Tensor  # [lengths, heads]
    offsets: Tensor

    def __call__(self, batch: Batch, last_tokens: Tensor) -> Tensor:
        """[T, lengths x heads]. The state holds each token plus 1, so that it starts with none."""
        numbers = batch.by_sequence((batch.tokens + 1).float()[:, None].expand(-1, len(self.shifts)))
        tokens = batch.recur(partial(convolve, numbers, self.shifts, last_tokens)).flatten(0, 1).long() - 1
        own, earlier = tokens.tensor_split([1], 1)
        is_cut_off = ((earlier < 0) | (earlier == self.end_token)).cumsum(1) > 0
        terms = torch.cat([own, earlier.masked_fill(is_cut_off, self.end_token)], 1) * self.multipliers
        _, *hashes = accumulate(terms.unbind(1), torch.bitwise_xor)
        return (torch.stack(hashes, 1)[:, :, None] % self.sizes + self.offsets).flatten(1)


@dataclass(frozen=True)
class NgramEmbeddings:
    hashes: Hashes
    table: MappedTable
    projection: Linear  # to a key for each stream, and one value
    key_norm: RmsNorm
    query_norm: RmsNorm
    value_norm: RmsNorm
    taps: Tensor  # with rows of zeros between them, for their dilation

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, root: WeightLoader) -> Self:
        size, width = weights.checkpoint.size, stream_count(weights) * config.hidden_size
        longest = size("ngram_size", "ple.ngram_size", default=3, most=MAX_WIDTH)
        hashes, rows = _load_hashes(weights / "ple_embedding", longest)
        heads = hashes.sizes.numel()
        row_size = size(
            "embedding_length_per_layer_input", default=size("ple_embed_dim", default=config.hidden_size) // heads
        )
        table = _load_table(root if weights.checkpoint.is_gguf else weights / "ple_embedding", rows, row_size)
        projection = Linear.load(weights, {"key_proj": width, "value_proj": config.hidden_size}, heads * row_size)
        key, query, value = (load_stream_norm(weights / f"norm_{name}", config) for name in ("key", "query", "conv"))
        tap_count = size("ple_conv_kernel_size", "ple.conv_kernel", default=4, most=(MAX_WIDTH - 1) // longest + 1)
        taps = torch.zeros((tap_count - 1) * longest + 1, width, dtype=torch.float32, device=weights.device)
        taps[::longest] = load_taps(weights, "conv1d.weight", width, tap_count)
        return cls(hashes, table, projection, key, query, value, taps)

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple((len(taps) - 1, taps.shape[1]) for taps in (self.hashes.shifts, self.taps))

    def __call__(self, streams: Tensor, batch: Batch, states: list[Tensor]) -> Tensor:
        """The streams, with the embeddings added."""
        shape = self.key_norm.weight.shape
        embedded = self.table(self.hashes(batch, states[0]).flatten(), streams.dtype).view(len(streams), -1)
        keys, value = self.projection(embedded).tensor_split([streams.shape[1]], 1)
        products = self.key_norm.apply(keys.unflatten(1, shape)) * self.query_norm.apply(streams.unflatten(1, shape))
        scores = products.sum(2, keepdim=True, dtype=torch.float32) / shape[1] ** 0.5
        gates = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid()
        gated = gates.to(value.dtype) * value[:, None]
        normed = batch.by_sequence(self.value_norm.apply(gated).flatten(1))
        return (
            streams
            + gated.flatten(1)
            + batch.recur(partial(convolve, normed, self.taps, states[1], silu=True)).flatten(0, 1)
        )


def _load_hashes(weights: WeightLoader, longest: int) -> tuple[Hashes, int]:
    """And the rows that they reach."""
    checkpoint, device = weights.checkpoint, weights.device
    with checkpoint.reading_settings():
        heads = checkpoint.size("heads_per_ngram", "ple.heads_per_ngram", default=8)
        multipliers, sizes, offsets = (
            torch.tensor(checkpoint.get(key) or weights.integers(name), dtype=torch.int64, device="cpu")
            for key, name in _CONSTANTS.items()
        )
        shapes = [tuple(numbers.shape) for numbers in (multipliers, sizes, offsets)]
        if (
            longest < 2
            or shapes != [(longest,), *[((longest - 1) * heads,)] * 2]
            or sizes.min() < 1
            or offsets.min() < 0
        ):
            raise ValueError(f"the hashes' constants do not fit {heads} heads for n-grams of up to {longest} tokens")
        ends = checkpoint.get("ple.eos_token_id", "eos_token_id")
        end_token = int(ends[0] if isinstance(ends, list) else ends)
    shifts = torch.eye(longest, dtype=torch.float32, device="cpu").flip(0)
    tensors = shifts, multipliers, sizes.view(-1, heads), offsets.view(-1, heads)
    return Hashes(end_token, *(tensor.to(device) for tensor in tensors)), int((offsets + sizes).max())


def _load_table(weights: WeightLoader, rows: int, row_size: int) -> MappedTable:
    """Safetensors hold it in shards. Either way it may have spare rows."""
    names = list(takewhile(weights.has, (f"ngram_embedding.shard_{index}.weight" for index in count())))
    shards, scales = zip(
        *(
            weights.mapped(name, info.shape[0] if (info := weights.info(name)) and info.shape else rows, row_size)
            for name in names or ["ngram_embedding.weight"]
        ),
        strict=True,
    )
    if len({shard.format for shard in shards}) > 1 or len(set(scales)) > 1 or sum(map(len, shards)) < rows:
        raise ModelError(f"the n-gram table of {weights.checkpoint.description} must have {rows} rows, of one format")
    return MappedTable(shards, scales[0])
