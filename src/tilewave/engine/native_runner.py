"""Runs steps on tilewave's own decoder, over a paged cache. On a GPU, each shape of step is captured as a graph."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from tilewave.engine import buckets
from tilewave.engine.buckets import Shape
from tilewave.engine.caches import Caches
from tilewave.engine.graphs import Graphs
from tilewave.engine.inputs import Inputs, select_rows
from tilewave.engine.request import Chunk
from tilewave.engine.runner import Limits, Logits, Pool
from tilewave.errors import OutOfMemoryError
from tilewave.layers.cache import PAGE_SIZE, CacheFormat
from tilewave.layers.decoder import Decoder
from tilewave.ops.attention import paged_attention
from tilewave.ops.norm import rms_norm
from tilewave.runtime.dispatch import explain, portable
from tilewave.runtime.launch import ceil_div


class NativeRunner:
    def __init__(self, decoder: Decoder, format: CacheFormat, limits: Limits) -> None:
        self.device = decoder.device
        self.dtype = decoder.dtype
        self.vocabulary = decoder.config.vocab_size
        self.backend = decoder.backend
        self.runs_ahead = self.pads = self.device.type == "cuda"
        self.warm_up_seconds = 0.0
        self.decoder = decoder
        self._format = format
        self.limits = limits
        self.caches = Caches(decoder.cache_specs, format, limits, self.dtype, self.device)
        self.layout = self.caches.layout
        self._logits = torch.empty(0, self.vocabulary, dtype=torch.float32, device=self.device)
        self._make_inputs()
        # PyTorch's experts and recurrences read their indices on the host, which no graph can hold.
        captures = self.device.type == "cuda" and (decoder.is_dense or self._backend_of_kernels() != "torch")
        self._graphs = Graphs(self.device) if captures else None

    def attention_backend(self) -> str:
        if not self.caches.paged:
            return self._backend_of_kernels()
        cache, table = next(iter(self.caches.paged.values())), self.sampled[:1]
        q = torch.empty(1, cache.spec.heads, cache.spec.head_size, dtype=self._format.dtype, device=self.device)
        return explain(paged_attention, q, cache.k, cache.v, table[None], table, backend=self.backend).backend

    def grow(self, pool: Pool, count: int) -> int:
        if count > self.caches.counts[pool] and (grown := self.caches.grown_count(pool, count)):
            with self._warming_up(), torch.inference_mode(), suppress(OutOfMemoryError):
                if self._graphs:
                    self._graphs.clear()
                self.caches.resize(pool, grown)
                sampled = self.sampled
                self._make_inputs()
                self.sampled.copy_(sampled)
                torch.cuda.empty_cache()  # the old pages, which nothing else would fit in
        return self.caches.counts[pool]

    def copy_state(self, source: int | None, target: int) -> None:
        self.caches.copy_state(source, target)

    def shape(self, tokens: int, sequences: int, keys: int) -> Shape:
        """That of a step with these counts, whose longest sequence has `keys`."""
        shape = (buckets.padded if self.pads else buckets.exact)(tokens, sequences, keys)
        return shape._replace(pages=min(shape.pages, self._widest_table))

    def capture(self, shapes: Iterable[Shape]) -> None:
        """The largest go first, so that the others fit in their memory."""
        for shape in sorted(shapes, reverse=True):
            self._hold_logits(shape)
            if self._graphs and shape not in self._graphs:
                with self._warming_up():
                    self._graphs.capture(shape, partial(self.forward, shape))

    def run(self, chunks: Sequence[Chunk]) -> Logits:
        counts = [chunk.end - chunk.start for chunk in chunks]
        shape = self.shape(sum(counts), len(chunks), max(chunk.end for chunk in chunks))
        keeping = [row for row, chunk in enumerate(chunks) if chunk.request.keep_logits]
        self._inputs.upload(chunks, shape)
        if self._graphs and (shape.decodes or not keeping):
            if shape not in self._graphs:
                self.capture([shape])
            self._graphs.replay(shape)
        else:
            hidden = self.forward(shape)
        kept: dict[int, Tensor] = {}
        if keeping:
            every = self._logits if shape.decodes else self.decoder.logits(hidden)
            own = every[: sum(counts)].split(counts)
            kept = {row: own[row].to(torch.float32, copy=True) for row in keeping}
        return Logits(self._logits[: len(chunks)], kept)

    def forward(self, shape: Shape) -> Tensor:
        """Run the uploaded step, leave each sequence's logits in their buffer, and return all the hidden states."""
        self._hold_logits(shape)
        batch = self._inputs.batch(shape)
        hidden = self.decoder(batch, self.caches.of_layers)
        last = hidden if batch.logit_rows is None else select_rows(hidden, batch.logit_rows)
        self._logits[: shape.sequences].copy_(self.decoder.logits(last))
        return hidden

    def _hold_logits(self, shape: Shape) -> None:
        if shape.sequences > len(self._logits):
            # A graph keeps the buffer's address, so on a GPU it has its full size from the start.
            rows = self._largest_shape().sequences if self.pads else shape.sequences
            self._logits = torch.empty(rows, self.vocabulary, dtype=torch.float32, device=self.device)

    def _largest_shape(self) -> Shape:
        limits = self.limits
        tokens = buckets.padded(limits.step_tokens, 1, 1).tokens
        decoding, mixed = (buckets.padded(limits.sequences + more, limits.sequences, 1) for more in (0, 1))
        sequences = max(decoding.sequences, mixed.sequences)
        return Shape(tokens, sequences, self._widest_table, False)

    @torch.inference_mode()
    def _make_inputs(self) -> None:
        self._widest_table = min(self.caches.counts["pages"], ceil_div(self.limits.context, PAGE_SIZE))
        self._inputs = Inputs(self._largest_shape(), self.layout, self.device)
        self.sampled: Tensor = self._inputs.sampled

    def _backend_of_kernels(self) -> str:
        x = torch.empty(1, 16, dtype=self.dtype, device=self.device)
        return explain(rms_norm, x, None, 1.0, backend=portable(self.backend)).backend

    @contextmanager
    def _warming_up(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.warm_up_seconds += time.perf_counter() - started
