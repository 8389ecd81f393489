"""Runs steps on tilewave's own decoder, over a paged KV cache. Each shape of step is a graph that replays."""

import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewave.engine import buckets, device_memory
from tilewave.engine.buckets import Shape, StepSize
from tilewave.engine.cpu_graphs import CpuGraphs
from tilewave.engine.drafting.costs import step_cost
from tilewave.engine.drafting.drafter import Drafter
from tilewave.engine.drafting.lookup import Lookup
from tilewave.engine.drafting.network import NetworkDrafter
from tilewave.engine.drafting.planner import Planner
from tilewave.engine.graphs import Graphs
from tilewave.engine.images import images_of
from tilewave.engine.inputs import Inputs
from tilewave.engine.kv_cache.block_files import BlockFiles
from tilewave.engine.kv_cache.budget import Budget, least_sizes
from tilewave.engine.kv_cache.manager import CacheManager
from tilewave.engine.kv_cache.memory import CacheMemory
from tilewave.engine.limits import MAX_CAPTURED_TOKENS, Limits
from tilewave.engine.request import Chunk
from tilewave.engine.runner import Logits, sequence_table
from tilewave.layers.batch import Commit, Images
from tilewave.layers.cache import PAGE_SIZE, CacheFormat
from tilewave.layers.decoder import Decoder
from tilewave.layers.draft import select_rows
from tilewave.ops.attention import paged_attention
from tilewave.ops.norm import rms_norm
from tilewave.runtime import memory
from tilewave.runtime.cpu.tasks import linking_seconds
from tilewave.runtime.dispatch import explain
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.preference import preferring
from tilewave.runtime.transfers import download

_MOST_RECORDED_TOKENS = 64  # of a prompt on a CPU. In a longer step, Python's share of the time is small


class NativeRunner:
    """It begins with the least KV cache, so that the largest step can be measured before `settle` sets the budget."""

    def __init__(self, decoder: Decoder, format: CacheFormat, limits: Limits) -> None:
        self.device = decoder.device
        self.dtype = decoder.dtype
        self.vocabulary = decoder.config.vocab_size
        self.preference = decoder.preference
        self.runs_ahead = self.pads = self.device.type == "cuda"
        self.decoder = decoder
        self.format = format
        self._reserved_before = memory.reserved(self.device)
        self.caches = CacheMemory(decoder.cache_specs, format, limits, self.dtype, decoder.cache_devices)
        self.limits = limits = replace(
            limits,
            sequences=device_memory.most_sequences(self.caches, limits, self.vocabulary),
            drafts=0 if self.caches.varying_rotary else limits.drafts,  # whose frequencies the host must know
        )
        for pool, size in least_sizes(self.caches).items():
            self.caches.resize(pool, size)
        self.budget: Budget | None = None
        self.table = sequence_table(limits, self.device)

        self._most_pages = ceil_div(min(limits.context, limits.cache_tokens or limits.context), PAGE_SIZE)
        sequences = buckets.at_least(limits.sequences)
        rows = max(sequences, buckets.at_least(limits.verified_tokens))
        largest = Shape(max(buckets.at_least(limits.step_tokens), rows), sequences, self._most_pages, 0)
        self._inputs = Inputs(largest, self.table, self.caches)
        self.sampled = torch.zeros(rows, dtype=torch.int32, device=self.device)
        self._counts = torch.zeros(sequences, dtype=torch.int32, device=self.device)
        self._shape = largest  # of the last step
        self._commits: list[Commit] = []
        self._weakly = weakref.proxy(self)  # for what calls back, so that a dropped model is freed at once
        run_draft = partial(NativeRunner._run_draft, self._weakly)
        self.drafter = decoder.draft and NetworkDrafter(decoder.draft, decoder, self.table, run_draft)

        # PyTorch's experts and recurrences read their indices on the host, which no CUDA graph can hold.
        kernels = "" if self.device.type == "meta" else self._backend_of_kernels()
        self.graphs: Graphs | CpuGraphs | None = CpuGraphs() if kernels == "cpu" else None
        if all(home.type == "cuda" for home in self.caches.shares) and (decoder.is_dense or kernels != "torch"):
            self.graphs = Graphs(self.device)
        self._is_graph = False  # of the last step
        self._logits = torch.empty(
            0 if self.graphs is None else rows, self.vocabulary, dtype=torch.float32, device=self.device
        )
        self._captured_moves = self.caches.moves
        self._capturing_seconds = 0.0
        self._linked_before = linking_seconds()

    @property
    def warm_up_seconds(self) -> float:
        return self._capturing_seconds + self.caches.resizing_seconds + linking_seconds() - self._linked_before

    @property
    def most_captured_tokens(self) -> int:
        """With weights on the host, a step's memory is too scarce to be estimated, so a CUDA graph measures it."""
        return (
            self.limits.step_tokens if self.decoder.host_weights else min(self.limits.step_tokens, MAX_CAPTURED_TOKENS)
        )

    def attention_backend(self) -> str:
        if not self.caches.paged:
            return self._backend_of_kernels()
        cache = next(iter(self.caches.paged.values()))
        table = torch.empty(1, dtype=torch.int32, device=cache.k.device)
        q = torch.empty(1, cache.spec.heads, cache.spec.head_size, dtype=self.format.dtype, device=table.device)
        with preferring(self.preference):
            return explain(paged_attention, q, cache.k, cache.v, table[None], table).backend

    def cache_bytes(self) -> int:
        """What is left for the KV cache, beside the CUDA graphs that are captured by now."""
        taken = memory.reserved(self.device) - self._reserved_before
        is_step_taken = isinstance(self.graphs, Graphs) and len(self.graphs) > 0
        is_step_taken &= self.most_captured_tokens == self.limits.step_tokens
        lent = self.decoder.elastic.nbytes if self.decoder.elastic else 0
        return device_memory.for_cache(self.caches, self.limits, self.decoder, taken, lent, is_step_taken)

    def settle(self) -> Budget:
        if self.budget is None:
            elastic = self.decoder.elastic
            self.budget = Budget.settle(self.caches, self.limits, self.cache_bytes(), lends=elastic is not None)
            if elastic:
                elastic.resize(min(elastic.nbytes, self.budget.total - self.caches.bytes_for(self.budget.first)))
            for pool, size in self.budget.first.items():
                if size > self.caches.sizes[pool]:
                    self.caches.resize(pool, size)
        return self.budget

    def cache_manager(self, prefix_cache: bool, files: BlockFiles | None) -> CacheManager:
        return CacheManager(self.caches, self.settle(), prefix_cache, self.decoder.elastic, files)

    def planner(self, fixed: int | None, *, looks_up: bool) -> Planner | None:
        """`fixed` is a length for every draft."""
        if not self.limits.drafts:
            return None
        drafters: list[Drafter] = [self.drafter] if self.drafter else []
        drafters += [Lookup(self.table)] if looks_up else []
        return Planner(
            drafters, step_cost(self.decoder, self.pads), fixed=fixed, has_graphs=isinstance(self.graphs, Graphs)
        )

    def shape(self, size: StepSize) -> Shape:
        if self.pads:
            return buckets.padded(size, self.limits.sequences, self._most_pages)
        shape = buckets.exact(size)
        return shape if self.graphs is None else shape._replace(pages=buckets.width(size, self._most_pages))

    def capture(self, shapes: Iterable[Shape]) -> None:
        """The largest go first, so that the others fit in their memory."""
        if self.graphs is None:
            return
        if self._has_moved:
            self._captured_moves = self.caches.moves
            self.graphs.clear()
        for shape in sorted(shapes, reverse=True):
            forward = partial(NativeRunner._forward_to_buffer, self._weakly, shape)
            commit = partial(NativeRunner._commit, self._weakly, self._counts[: shape.sequences])
            self._capture(shape, *[forward, commit][: 1 + self._has_commit(shape)])

    def run(self, chunks: Sequence[Chunk], propose: Callable[[], None]) -> Logits:
        counts = [chunk.end - chunk.start for chunk in chunks]
        tokens, drafts = sum(counts), sum(chunk.drafts for chunk in chunks)
        query_len = max(counts) if tokens == len(chunks) + drafts else 0
        shape = self._shape = self.shape(StepSize(tokens, len(chunks), max(chunk.end for chunk in chunks), query_len))
        keeping = [index for index, chunk in enumerate(chunks) if chunk.request.keep_logits]
        pools = any(chunk.request.pooling for chunk in chunks)
        images = images_of(chunks, shape.tokens, self.device)
        self._inputs.upload(chunks, shape)
        is_short = tokens <= (self.most_captured_tokens if self.device.type == "cuda" else _MOST_RECORDED_TOKENS)
        is_graph = self._is_graph = (
            self.graphs is not None and not images and not pools and bool(query_len or (is_short and not keeping))
        )
        if is_graph and self.graphs is not None and (shape not in self.graphs or self._has_moved):
            # With the wider ones too, so that none is missing when these sequences grow. Drafts have too many shapes.
            widths = [shape.pages] if drafts else buckets.widths(query_len, self._most_pages)
            self.capture(shape._replace(pages=width) for width in widths if width >= shape.pages)
        if self.drafter:
            self.drafter.begin(chunks)
        if drafts:
            propose()
        with self.decoder.host_weights.step() if self.decoder.host_weights else nullcontext():
            if is_graph and self.graphs is not None:
                self.graphs.replay(shape)
                logits = self._logits
            else:
                hidden, logits = self._forward(shape, images)
        kept = self._pooled(chunks, hidden[:tokens].split(counts)) if pools else {}
        if keeping:
            by_chunk = (logits if query_len else self._logits_of(hidden))[:tokens].split(counts)
            kept |= {index: by_chunk[index].to(torch.float32, copy=True) for index in keeping}
        return Logits(logits[: len(chunks) + drafts].float(), kept)

    def advance(self) -> Tensor:
        shape = self._shape
        counts = self._counts[: shape.sequences]
        with preferring(self.preference):
            self._inputs.advance(shape, self.sampled, counts)
        if self.graphs is None or not self._is_graph:
            self._commit(counts)
        elif self._has_commit(shape):
            self.graphs.replay(shape, 1)
        return counts

    def rehearse(self, shape: Shape, layers: Sequence[int]) -> None:
        """Call every op of a step with only these layers, in a dry run."""
        decoder, caches = self.decoder, self.caches.of_layers
        self.decoder = replace(decoder, blocks=[decoder.blocks[layer] for layer in layers])
        self.caches.of_layers, self._shape = [caches[layer] for layer in layers] + caches[len(decoder.blocks) :], shape
        if self.drafter and shape.query_len > 1:
            for is_short in {False, self.drafter.has_short_head}:
                self._draft(shape, 1, is_short)
        self._forward(shape)
        self.advance()
        self.decoder, self.caches.of_layers = decoder, caches

    @property
    def _has_moved(self) -> bool:
        return self._captured_moves != self.caches.moves

    @property
    def _draft_caches(self) -> list[Any]:
        return self.caches.of_layers[len(self.decoder.blocks) :]

    def _capture(self, key: Hashable, *parts: Callable[[], object]) -> None:
        if self.graphs is not None and key not in self.graphs:
            started = time.perf_counter()
            try:
                self.graphs.capture(key, *parts)
            finally:
                self._capturing_seconds += time.perf_counter() - started

    def _run_draft(self, depth: int, is_short: bool) -> None:
        key = self._shape, depth, is_short
        if self.graphs is None:
            self._draft(*key)
        else:
            self._capture(key, partial(NativeRunner._draft, self._weakly, *key))
            self.graphs.replay(key)

    def _draft(self, shape: Shape, depth: int, is_short: bool) -> None:
        assert self.drafter
        with preferring(self.preference):
            self.drafter.draft(self._inputs.batch(shape), self._inputs.rows(shape), self._draft_caches, depth, is_short)

    def _forward(self, shape: Shape, images: Images | None = None) -> tuple[Tensor, Tensor]:
        """Run the uploaded step. Returns all the hidden states, and the logits that are sampled from."""
        with preferring(self.preference):
            batch = self._inputs.batch(shape, images)
            hidden = self.decoder(batch, self.caches.of_layers)
            if self.drafter:
                self.drafter.follow(batch, self._inputs.rows(shape), hidden, self._draft_caches)
        self._commits = batch.commits
        last = hidden if batch.logit_rows is None else select_rows(hidden, batch.logit_rows)
        return hidden, self._logits_of(last)

    def _logits_of(self, hidden: Tensor) -> Tensor:
        with preferring(self.preference):
            return self.decoder.logits(hidden)

    def _pooled(self, chunks: Sequence[Chunk], hidden: Sequence[Tensor]) -> dict[int, Tensor]:
        """They are on their way to the host."""
        pooled = {}
        with preferring(self.preference):
            for index, (chunk, rows) in enumerate(zip(chunks, hidden, strict=True)):
                if mode := chunk.request.pooling:
                    states = self.decoder.final_states(rows if mode == "mean" else rows[-1:])
                    pooled[index] = download(states.sum(0, dtype=torch.float32))
        return pooled

    def _forward_to_buffer(self, shape: Shape) -> None:
        self._logits[: shape.logit_rows].copy_(self._forward(shape)[1])

    def _has_commit(self, shape: Shape) -> bool:
        return shape.query_len > 1 and (
            "states" in self.caches.sizes or bool(self.drafter and self.drafter.network.carried_size)
        )

    def _commit(self, counts: Tensor) -> None:
        commits, self._commits = self._commits, []
        with preferring(self.preference):
            for commit in commits:
                commit(kept=counts)

    def _backend_of_kernels(self) -> str:
        x = torch.empty(1, 16, dtype=self.dtype, device=self.device)
        with preferring(self.preference):
            return explain(rms_norm, x, None, 1.0).backend
