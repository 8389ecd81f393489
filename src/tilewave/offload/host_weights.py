"""The weights of a model that lie in host memory, and the modules that take their place in its layers."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewave.formats.qtensor import Stored
from tilewave.layers.decoder import Decoder, Layer
from tilewave.layers.experts import Experts
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Normed
from tilewave.offload.expert_cache import ExpertCache, ExpertCaches
from tilewave.offload.modules import Packing, parts_of, rebuilt
from tilewave.offload.placement import BORROWED_SHARE, Placement, expert_count, lent_slots, moves_embeddings
from tilewave.offload.streaming import Streamer
from tilewave.ops.linear.problem import Gate
from tilewave.ops.norm import rms_norm
from tilewave.ops.route import Routing
from tilewave.runtime.cpu.isa import host
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.pinned import Pinned, Word, pinned

STREAMED_ROWS = 16  # from this many tokens for each matrix on, the CPU would take longer than the bus
_TIMED_BYTES = 2**28


@dataclass(eq=False)
class _Moved:
    """One module's weights. They are kept once, in the planes that a GPU reads, which the CPU's kernels read too."""

    packing: Packing[Any]
    memory: Pinned
    streamed_tokens: int  # the fewest for which they are copied to the GPU
    cache: ExpertCache | None = None
    in_buffers: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.on_cpu, self.in_place = map(self.packing.over, self.memory)

    def copy_to(self, buffer: Tensor) -> None:
        if self.cache and self.cache.keeps:
            self.cache.copy_all(buffer)
        else:
            buffer[: self.packing.size].copy_(self.memory.on_host, non_blocking=True)


class HostWeights:
    """`place` is given each layer as soon as it is loaded, and `finish` then the whole model."""

    def __init__(self, placement: Placement, device: torch.device, *, is_unified: bool, rounds: bool) -> None:
        """`rounds` is whether the CPU may round activations to 8 bits."""
        self._placement, self._device, self._is_unified, self._rounds = placement, device, is_unified, rounds
        self._moved: list[_Moved] = []
        self._streamer = Streamer(0, device)
        self._has_failed = False
        self.worker: Any = None  # a `CpuWorker`, if the CPU can take part
        self.elastic: ExpertCaches | None = None
        self.bus_share = 1.0  # of the rate at which it and the CPU together can read missing experts

    def place(self, index: int, layer: Layer) -> Layer:
        modules, stand_ins = self._placement.on_host(index, layer), {}
        chosen = max((routing.chosen for routing in parts_of(layer, Routing)), default=1)
        for module in modules:
            packing = Packing(module)
            tokens = ceil_div(STREAMED_ROWS * max(expert_count(module), chosen), chosen)
            moved = _Moved(packing, self._pinned(packing, module), tokens)
            if self._is_unified:
                stand_ins[id(module)] = moved.in_place
            else:
                stand_ins[id(module)] = (HostExperts if isinstance(module, Experts) else HostLinear)(self, moved)
                self._moved.append(moved)
        return rebuilt(layer, Linear | Experts, lambda module: stand_ins.get(id(module), module))

    def finish(self, decoder: Decoder) -> Decoder:
        if moves_embeddings(decoder):
            decoder = replace(decoder, embeddings=self._in_place(decoder.embeddings))
        return decoder if self._is_unified else replace(decoder, host_weights=self)

    def allocate(self) -> None:
        """What passes through the GPU, once loading has let go of its own buffers."""
        if not self._moved:
            return
        lent = self._allocate_caches([moved for moved in self._moved if expert_count(moved.packing.module)])
        self._streamer = Streamer(max(moved.packing.size for moved in self._moved), self._device, lent)
        for moved in self._moved:
            moved.in_buffers = list(map(moved.packing.over, self._streamer.buffers))
        if Word.is_supported(self._device) and not isinstance(isa := host(), str):
            from tilewave.offload.cpu_worker import CpuWorker

            largest = max(moved.streamed_tokens * _token_bytes(moved.packing.module) for moved in self._moved)
            self.worker = CpuWorker(largest, self._device, isa, rounds=self._rounds)
            self.bus_share = self._measured_bus_share()

    @property
    def hit_rate(self) -> float:
        """The share of the experts chosen so far, outside prompts, that were in the cache. It waits for the GPU."""
        hits, choices = sum((moved.cache.counts.cpu() for moved in self._moved if moved.cache), torch.zeros(2)).tolist()
        return hits / max(choices, 1)

    @contextmanager
    def step(self) -> Iterator[None]:
        """One that fails may have given a slot to an expert, and not have fetched it."""
        for moved in self._moved if self._has_failed else ():
            if moved.cache and moved.cache.keeps:
                moved.cache.fetch_again()
        self._has_failed = True
        with self.worker.step() if self.worker else nullcontext():
            yield
        self._has_failed = False

    def one_pass(self) -> AbstractContextManager[None]:
        return self._streamer.one_pass()

    def streamed(self, moved: _Moved, tokens: int) -> Any:
        """The module, with its weights on the GPU."""
        later = self._moved[self._moved.index(moved) + 1 :]
        following = next((other.copy_to for other in later if tokens >= other.streamed_tokens), None)
        return moved.in_buffers[self._streamer.take(moved.copy_to, following)]

    def start(self, moved: _Moved, key: Any, compute: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], Tensor]:
        """Begin `compute(module, *inputs)`, on the CPU if it can. Otherwise the GPU reads the weights over the bus."""
        if self.worker and _has_only_kernels(moved.on_cpu):
            return self.worker.start((moved, key), partial(compute, moved.on_cpu), inputs)
        return partial(compute, moved.in_place, *inputs)

    def _pinned(self, packing: Packing[Any], module: Any) -> Pinned:
        memory = pinned(packing.size, self._device)
        packing.fill(memory.on_host, module)
        return memory

    def _in_place(self, table: Stored) -> Stored:
        packing = Packing(module := Linear([table], None))
        return packing.over(self._pinned(packing, module).on_device).weights[0]

    def _allocate_caches(self, layers: list[_Moved]) -> Tensor | None:
        """Returns the part of them that a prompt's weights pass through, if there is one."""
        placement, sources, lent = self._placement, [(one.packing, one.memory.on_device) for one in layers], None
        if not layers:
            return None
        if placement.cached_experts:
            rows = lent_slots([(one.packing.size, expert_count(one.on_cpu)) for one in self._moved], placement)
            kept = ExpertCaches(sources, placement.cached_experts, rows, is_elastic=placement.is_elastic)
            caches, self.elastic, lent = (
                kept.layers,
                kept if placement.is_elastic else None,
                kept.lent if rows else None,
            )
        else:
            slots = ceil_div(max(expert_count(one.on_cpu) for one in layers), BORROWED_SHARE)
            size = max(Packing(one.on_cpu, 1).size for one in layers)
            block = torch.zeros(slots, size, dtype=torch.uint8, device=self._device)
            caches = [ExpertCache(*source, block, 0, keeps=False) for source in sources]
        for one, cache in zip(layers, caches, strict=True):
            one.cache = cache
        return lent

    def _measured_bus_share(self) -> float:
        """In sixteenths, so that loads of a model seldom differ. Each trial reads weights that no cache holds."""
        bus, cpu = [], []
        for moved in sorted(self._moved, key=lambda moved: -moved.packing.size)[:3]:
            source = moved.memory.on_host[:_TIMED_BYTES]
            cpu.append(_seconds(source.view(torch.int64).sum))
            bus.append(_seconds(partial(self._streamer.buffers[0, : len(source)].copy_, source)))
        return max(round(16 * min(cpu) / (min(cpu) + min(bus))), 1) / 16


@dataclass(frozen=True)
class HostLinear:
    """Stands in for a `Linear`."""

    weights: HostWeights
    moved: _Moved

    def __call__(self, x: Tensor | Normed, *, gate: Gate | None = None, residual: Tensor | None = None) -> Tensor:
        tokens = len(x.x if isinstance(x, Normed) else x)
        if tokens >= self.moved.streamed_tokens:
            return self.weights.streamed(self.moved, tokens)(x, gate=gate, residual=residual)
        x = rms_norm(*x) if isinstance(x, Normed) else x
        out = self.weights.start(self.moved, gate, lambda linear, x: linear(x, gate=gate), x)()
        return out * 1 if residual is None else out + residual  # a kernel reads host memory sooner than a copy begins


@dataclass(frozen=True)
class HostExperts:
    """Stands in for `Experts`. The GPU computes those that it has or fetches, while the CPU computes the rest."""

    weights: HostWeights
    moved: _Moved

    def __call__(
        self,
        x: Tensor,
        experts: Tensor,
        routing_weights: Tensor,
        shared: Tensor | None = None,
        residual: Tensor | None = None,
        is_routed_early: bool = False,
    ) -> Tensor:
        cache = self.moved.cache
        if len(x) >= self.moved.streamed_tokens or cache is None:
            return self.weights.streamed(self.moved, len(x))(x, experts, routing_weights, shared, residual)
        assigned = cache.assign(experts, self.weights.bus_share)
        from_host = self.weights.start(self.moved, None, _routed, assigned.on_host, routing_weights, x)
        cache.fetch(assigned.fetched, assigned.fetched_slots)
        return cache.experts(x, assigned.slots, routing_weights, shared, residual) + from_host()


def _routed(module: Experts, experts: Tensor, routing_weights: Tensor, x: Tensor) -> Tensor:
    return module(x, experts, routing_weights[:, : experts.shape[1]])


def _has_only_kernels(module: Linear | Experts) -> bool:
    """Scales, reordered inputs and a gate over two stacks take ops of PyTorch's that the CPU's server cannot call."""
    if isinstance(module, Linear):
        return module.scales is None and module.order is None
    return len(module.gate_up) == 1 and module.gate_up[0].is_plain and module.down.is_plain


def _token_bytes(module: Linear | Experts) -> int:
    """A bound on a token's inputs, and on its output."""
    if isinstance(module, Linear):
        return 4 * max(module.weights[0].shape[1], sum(len(weight) for weight in module.weights))
    return 4 * (module.down.weight.shape[1] + 2 * expert_count(module) + 1)


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
