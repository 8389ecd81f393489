"""The memory behind every layer's cache, in three pools that grow apart."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from tilewave.engine.runner import Layout, Limits, Pool
from tilewave.engine.stores import SPARE_STATES, window_pages
from tilewave.errors import ModelError
from tilewave.layers.cache import PAGE_SIZE, Cache, CacheFormat, CacheSpec, PagedKV, RecurrentState, SharedKV
from tilewave.layers.rotary import Rotary
from tilewave.runtime import memory
from tilewave.runtime.launch import ceil_div

_FIRST_TOKENS = 2**15  # the cache begins with at most these,
_FIRST_BYTES = {"cuda": 2**30, "cpu": 2**28}  # and at most this size
_SPARE_SHARE = 0.2  # of the free memory, which growing leaves for a step's activations
_STATE_ALIGNMENT = 64  # floats
_CHUNK_SHARE = 0.15  # of a long sequence's cache, which a prompt's chunk may add to the windows
_LEAST_STEP = 512


class Caches:
    """A model with no layer of full attention still counts pages, which then take no memory."""

    def __init__(
        self, specs: Sequence[CacheSpec], format: CacheFormat, limits: Limits, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._specs = specs
        self._limits = limits
        self._device = device
        self.paged = {
            layer: Cache(spec, format, _slides(spec, limits), dtype, device)
            for layer, spec in enumerate(specs)
            if isinstance(spec, PagedKV)
        }
        shapes = [shape for spec in specs if isinstance(spec, RecurrentState) for shape in spec.shapes]
        self._state_sizes = [prod(shape) + -prod(shape) % _STATE_ALIGNMENT for shape in shapes]
        self._states = torch.zeros(
            0, sum(self._state_sizes), dtype=torch.float32, device=device
        )  # a row copies at once
        window = max((cache.spec.window or 0 for cache in self.paged.values() if cache.slides), default=0)
        self.layout = Layout(window, bool(shapes), _varying_rotary(specs))
        self.counts: dict[Pool, int] = {"pages": 0, "window": 0, "states": 0}
        self._unit_bytes = {pool: sum(format.page_bytes(own.spec) for own in self._in(pool)) for pool in self.counts}
        self._unit_bytes["states"] = 4 * self._states.shape[1]
        self.of_layers: list[Any] = []
        self.resize("pages", self._first_pages())
        if window:
            self.resize("window", window_pages(window, limits.step_tokens))
        if shapes:
            self.resize("states", 2 + SPARE_STATES)

    @property
    def nbytes(self) -> int:
        return sum(count * self._unit_bytes[pool] for pool, count in self.counts.items())

    def grown_count(self, pool: Pool, least: int) -> int | None:
        """None if it cannot reach `least`. It doubles, since every graph must then be captured again."""
        count, limits = self.counts[pool], self._limits
        if pool == "pages" and limits.cache_tokens is not None:
            return None
        wanted = max(least, 2 * count)
        of_one = {"pages": ceil_div(limits.context, PAGE_SIZE), "window": 2 * window_pages(self.layout.window, 32)}
        if least <= of_one.get(pool, 0):
            wanted = min(wanted, of_one[pool])
        if (free := memory.available(self._device)) is not None and self._unit_bytes[pool]:
            affordable = int(free * (1 - _SPARE_SHARE)) // self._unit_bytes[pool]
            wanted = min(wanted, affordable if pool == "states" else count + affordable)
        return wanted if wanted >= least else None

    @torch.inference_mode()
    def resize(self, pool: Pool, count: int) -> None:
        """Every page and state keeps its number and contents."""
        size = (count - self.counts[pool]) * self._unit_bytes[pool]
        what = f"a cache of {count} states" if pool == "states" else f"a cache of {count * PAGE_SIZE} tokens"
        with memory.allocating(
            what, size, self._device, "use a smaller model" if pool == "states" else "use a q8_0 cache"
        ):
            for cache in self._in(pool):
                cache.resize(count)
            if pool == "states":
                states = self._states.new_zeros(count, self._states.shape[1])
                states[: len(self._states)] = self._states
                self._states = states
        self.counts[pool] = count
        self.of_layers = self._by_layer()

    @torch.inference_mode()
    def copy_state(self, source: int | None, target: int) -> None:
        self._states[target] = 0 if source is None else self._states[source]

    def _in(self, pool: Pool) -> list[Cache]:
        return [cache for cache in self.paged.values() if pool == ("window" if cache.slides else "pages")]

    def _by_layer(self) -> list[Any]:
        parts = iter(self._states.split_with_sizes(self._state_sizes, 1))
        return [
            [next(parts)[:, : prod(shape)].unflatten(1, shape) for shape in spec.shapes]
            if isinstance(spec, RecurrentState)
            else self.paged[spec.layer if isinstance(spec, SharedKV) else layer]
            for layer, spec in enumerate(self._specs)
        ]

    def _first_pages(self) -> int:
        if self._limits.cache_tokens is not None:
            return ceil_div(self._limits.cache_tokens, PAGE_SIZE)
        size = _FIRST_BYTES.get(self._device.type, _FIRST_BYTES["cpu"])
        size = min(size, (memory.available(self._device) or 4 * size) // 4)
        return max(1, min(_FIRST_TOKENS // PAGE_SIZE, size // max(self._unit_bytes["pages"], 1)))


def step_tokens(specs: Sequence[CacheSpec], format: CacheFormat, limits: Limits) -> int:
    """A sliding layer holds a whole chunk beside its window, so where such layers weigh most, chunks are shorter."""
    paged = [spec for spec in specs if isinstance(spec, PagedKV)]
    sliding = sum(format.page_bytes(spec) for spec in paged if spec.window and spec.window < limits.context)
    needed = sum(format.page_bytes(spec) * min(spec.window or limits.context, limits.context, 2**15) for spec in paged)
    affordable = int(_CHUNK_SHARE * needed / sliding) // 256 * 256 if sliding else limits.step_tokens
    return min(limits.step_tokens, max(_LEAST_STEP, affordable))


def _slides(spec: PagedKV, limits: Limits) -> bool:
    """A window that would save nothing keeps all its pages, from which any prefix can be taken up."""
    return spec.window is not None and spec.window + limits.step_tokens < limits.context


def _varying_rotary(specs: Sequence[CacheSpec]) -> Rotary | None:
    varying = {spec.rotary.spec: spec.rotary for spec in specs if isinstance(spec, PagedKV) and spec.rotary.varies}
    if len(varying) > 1:
        raise ModelError("two kinds of layer scale RoPE by the sequence's length; tilewave runs at most one")
    return next(iter(varying.values()), None)
