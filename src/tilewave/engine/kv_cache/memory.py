"""The memory behind every layer's cache, in up to three pools of blocks.

A block is a page of all the layers with full attention, a page of all the sliding ones, or all the recurrent states of
one sequence.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from tilewave.engine.kv_cache.buffers import Buffer, CopiedBuffer, MappedBuffer, row_bytes
from tilewave.engine.limits import Limits
from tilewave.errors import ModelError
from tilewave.layers.cache import PAGE_SIZE, Cache, CacheFormat, CacheSpec, PagedKV, RecurrentState, SharedKV
from tilewave.layers.rotary import Rotary
from tilewave.runtime import memory, virtual_memory
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.transfers import upload

Pool = Literal["pages", "window", "states"]

MAX_BLOCKS = 2**22  # in a pool
_STATE_ALIGNMENT = 64  # floats
_CHUNK_SHARE = 0.15  # of a long sequence's cache, which a prompt's chunk may add to the windows
_LEAST_STEP = 512


class CacheMemory:
    """A model with no layer of full attention still has pages. They take no memory, and record its prefixes."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        format: CacheFormat,
        limits: Limits,
        dtype: torch.dtype,
        devices: Sequence[torch.device],
    ) -> None:
        """Each layer's cache lies on its entry of `devices`. The last is the model's own."""
        self.device = device = devices[-1]
        self._devices = devices
        self._specs = specs
        self.paged = {
            layer: Cache(spec, format, _slides(spec, limits), dtype, devices[layer])
            for layer, spec in enumerate(specs)
            if isinstance(spec, PagedKV)
        }
        self.window = max((cache.spec.window or 0 for cache in self.paged.values() if cache.slides), default=0)
        self.varying_rotary = _varying_rotary(specs)
        self._state_sizes = defaultdict[torch.device, list[int]](list)
        for spec, home in zip(specs, devices, strict=True):
            for shape in spec.shapes if isinstance(spec, RecurrentState) else ():
                self._state_sizes[home].append(prod(shape) + -prod(shape) % _STATE_ALIGNMENT)

        planes: dict[Pool, list[Tensor]] = {}  # with no rows yet
        if states := self._state_sizes.items():
            planes["states"] = [torch.zeros(0, sum(sizes), dtype=torch.float32, device=home) for home, sizes in states]
        if self.window:
            planes["window"] = [plane for cache in self.paged.values() for plane in cache.planes(sliding=True)]
        planes["pages"] = [plane for cache in self.paged.values() for plane in cache.planes(sliding=False)]
        self.block_bytes = {pool: sum(map(row_bytes, tensors)) for pool, tensors in planes.items()}
        self.shares = {  # the most of any pool's bytes that each device has
            home: max(_share(tensors, home) for tensors in planes.values()) or 1.0 for home in dict.fromkeys(devices)
        }
        self.sizes = dict.fromkeys(planes, 0)
        self.fixed_pages = limits.cache_tokens and ceil_div(limits.cache_tokens, PAGE_SIZE)
        self.granule = virtual_memory.granularity(device)  # 0 if the tensors move when a pool is resized
        self._buffers = {pool: [self._buffer(pool, plane) for plane in tensors] for pool, tensors in planes.items()}
        self.of_layers: list[Any] = []
        self.moves = 0  # how often tensors have got new addresses
        self.resizing_seconds = 0.0

    @property
    def nbytes(self) -> int:
        return self.bytes_for(self.sizes)

    def bytes_for(self, sizes: Mapping[Pool, int]) -> int:
        return sum(size * self.block_bytes[pool] for pool, size in sizes.items())

    @property
    def rounding_bytes(self) -> int:
        """The most that mapping whole granules adds to `nbytes`."""
        return self.granule * sum(
            isinstance(buffer, MappedBuffer) for pool in self._buffers.values() for buffer in pool
        )

    @property
    def mapped_bytes(self) -> int:
        """The part of `nbytes` that PyTorch does not count."""
        is_mapped = {
            pool: any(isinstance(buffer, MappedBuffer) for buffer in self._buffers[pool]) for pool in self.sizes
        }
        return sum(size * self.block_bytes[pool] for pool, size in self.sizes.items() if is_mapped[pool])

    def free_bytes(self, spare: int) -> int | None:
        """How far the pools can grow before some device has only `spare` bytes left, where that is known."""
        free = {home: memory.unreserved(home) for home in self.shares}
        known = [int((size - spare) / self.shares[home]) for home, size in free.items() if size is not None]
        return min(known, default=None)

    def copying_bytes(self, pool: Pool) -> int:
        """The old tensor that lives beside its copy while the pool is resized."""
        return max(
            (buffer.tensor.nbytes for buffer in self._buffers[pool] if isinstance(buffer, CopiedBuffer)), default=0
        )

    @torch.inference_mode()
    def resize(self, pool: Pool, size: int) -> None:
        """Every block that remains keeps its number and contents. If memory runs out, the pool keeps its size."""
        started, growth = time.perf_counter(), (size - self.sizes[pool]) * self.block_bytes[pool]
        what = f"a KV cache of {size} states" if pool == "states" else f"a KV cache of {size * PAGE_SIZE} tokens"
        advice = "use a smaller model" if pool == "states" else "use a q8_0 KV cache"
        try:
            with memory.allocating(what, int(max(growth, 0) * self.shares[self.device]), self.device, advice):
                self._resize_buffers(pool, size)
        except MemoryError:
            if growth > 0:
                with suppress(MemoryError), memory.allocating(what, 0, self.device, advice):
                    self._resize_buffers(pool, self.sizes[pool])
                size = self.sizes[pool]
                raise
        finally:  # where even a smaller copy found no room, a tensor stays longer than the part that the layers get
            self.sizes[pool] = size
            self._hand_out()
            self.resizing_seconds += time.perf_counter() - started

    @torch.inference_mode()
    def copy_state(self, source: int | None, target: int) -> None:
        """Queue a copy of one sequence's states, or of zeros."""
        for states in (buffer.tensor for buffer in self._buffers["states"]):
            states[target] = 0 if source is None else states[source]

    @torch.inference_mode()
    def read(self, pool: Pool, blocks: Sequence[int]) -> Tensor:
        """A copy of the blocks, with one row of int32 for each."""
        indices = {home: upload(blocks, torch.int64, home) for home in self.shares}
        parts = [words.index_select(0, indices[words.device]).to(self.device) for words in self._words(pool)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    @torch.inference_mode()
    def write(self, pool: Pool, blocks: Sequence[int], rows: Tensor) -> None:
        """The inverse of `read`."""
        indices, planes = {home: upload(blocks, torch.int64, home) for home in self.shares}, self._words(pool)
        for words, part in zip(planes, rows.split([words.shape[1] for words in planes], 1), strict=True):
            words.index_copy_(0, indices[words.device], part.to(words.device))

    def _words(self, pool: Pool) -> list[Tensor]:
        return [buffer.tensor.flatten(1).view(torch.int32) for buffer in self._buffers[pool]]

    def _buffer(self, pool: Pool, empty: Tensor) -> Buffer:
        if not virtual_memory.granularity(empty.device) or (pool == "pages" and self.fixed_pages):
            return CopiedBuffer(empty)
        total = torch.cuda.get_device_properties(empty.device).total_memory / self.shares[empty.device]
        return MappedBuffer(empty, min(ceil_div(int(total), self.block_bytes[pool]), MAX_BLOCKS))

    def _resize_buffers(self, pool: Pool, size: int) -> None:
        for buffer in self._buffers[pool]:
            buffer.resize(size)
            if isinstance(buffer, CopiedBuffer):
                self.moves += 1
                self._hand_out()  # so that the old tensor is freed before the next is copied

    def _hand_out(self) -> None:
        for pool, buffers in self._buffers.items():
            rows = min((len(buffer.tensor) for buffer in buffers), default=0)
            planes = (buffer.tensor[:rows] for buffer in buffers)
            for cache in self.paged.values() if pool != "states" else ():
                cache.take_planes(planes, sliding=pool == "window")
        states = zip(self._buffers.get("states", []), self._state_sizes.items(), strict=True)
        parts = {home: iter(buffer.tensor.split_with_sizes(sizes, 1)) for buffer, (home, sizes) in states}
        self.of_layers = [
            [next(parts[self._devices[layer]])[:, : prod(shape)].unflatten(1, shape) for shape in spec.shapes]
            if isinstance(spec, RecurrentState)
            else self.paged[spec.layer if isinstance(spec, SharedKV) else layer]
            for layer, spec in enumerate(self._specs)
        ]


def window_pages(window: int, chunk: int) -> int:
    """The most that a chunk of that many tokens writes and sees."""
    return ceil_div(window + chunk, PAGE_SIZE) + 1


def step_tokens(specs: Sequence[CacheSpec], format: CacheFormat, limits: Limits) -> int:
    """A sliding layer holds a whole chunk beside its window, so where such layers weigh most, chunks are shorter."""
    paged = [(spec.window or 0, *format.page_bytes(spec)) for spec in specs if isinstance(spec, PagedKV)]
    tokens = min(limits.context, 2**15)
    sliding = sum(passing for window, passing, _ in paged if window < limits.context)
    needed = sum(passing * min(window, tokens) + lasting * tokens for window, passing, lasting in paged)
    affordable = int(_CHUNK_SHARE * needed / sliding) // 256 * 256 if sliding else limits.step_tokens
    return min(limits.step_tokens, max(_LEAST_STEP, affordable))


def _share(planes: Sequence[Tensor], device: torch.device) -> float:
    return sum(row_bytes(plane) for plane in planes if plane.device == device) / max(sum(map(row_bytes, planes)), 1)


def _slides(spec: PagedKV, limits: Limits) -> bool:
    """A window that would save nothing keeps all its pages, so that a request can resume after any of them."""
    return spec.window is not None and spec.window + limits.step_tokens < limits.context


def _varying_rotary(specs: Sequence[CacheSpec]) -> Rotary | None:
    varying = {spec.rotary.spec: spec.rotary for spec in specs if isinstance(spec, PagedKV) and spec.rotary.varies}
    if len(varying) > 1:
        raise ModelError("two kinds of layer scale RoPE by the sequence's length; tilewave runs at most one")
    return next(iter(varying.values()), None)
