"""Which weights lie in host memory, and how a placement is found that fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewave.layers.decoder import Decoder, Layer
from tilewave.layers.experts import Experts
from tilewave.layers.linear import Linear
from tilewave.offload.modules import Packing, parts_of
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.memory import in_words

LEAST_BYTES = 2**19  # a smaller matrix stays on the GPU, since asking the CPU would take longer than reading it
BORROWED_SHARE = 3  # with no cache, one in so many of a layer's experts may visit the GPU in a step


@dataclass(frozen=True)
class Placement:
    """Both counts are of the first layers, as in llama.cpp."""

    host_layers: int = 0  # whose matrices all lie in host memory
    host_expert_layers: int = 0  # whose routed experts do
    cached_experts: int = 0  # of each such layer, that the GPU keeps by recent use
    is_elastic: bool = False  # whether it keeps more while the KV cache is small, and fewer when that is larger

    def __bool__(self) -> bool:
        return bool(self.host_layers or self.host_expert_layers)

    def on_host(self, index: int, layer: Layer) -> list[Any]:
        """A layer's modules that it moves, in the order in which they run."""
        linears = parts_of(layer, Linear) if index < self.host_layers else []
        experts = parts_of(layer, Experts) if index < max(self.host_layers, self.host_expert_layers) else []
        return [linear for linear in linears if Packing(linear).size >= LEAST_BYTES] + experts


class Needs(NamedTuple):
    """Bytes of weights."""

    gpu: int  # with the cache of experts, and the buffers that others pass through
    host: int


class Sizes:
    """Of a model on the meta device."""

    def __init__(self, skeleton: Decoder, weight_bytes: int, *, is_unified: bool) -> None:
        """`is_unified` is whether the GPU's memory is the host's, so that it reads every weight in place."""
        self.layers = len(skeleton.blocks)
        self._total, self._is_unified = weight_bytes, is_unified
        everything = Placement(self.layers)
        self._modules = [
            (index, Packing(module).size, expert_count(module))
            for index, layer in enumerate(skeleton.blocks)
            for module in everything.on_host(index, layer)
        ]
        self.experts = max((count for _, _, count in self._modules), default=0)  # in a layer
        self._embeddings = skeleton.embeddings.nbytes if moves_embeddings(skeleton) else 0

    def needs(self, placement: Placement) -> Needs:
        expert_layers = max(placement.host_layers, placement.host_expert_layers)
        moved = [
            (size, count)
            for index, size, count in self._modules
            if index < (expert_layers if count else placement.host_layers)
        ]
        if not moved:
            return Needs(self._total, 0)
        host = sum(size for size, _ in moved) + self._embeddings
        cache = sum(size // count * placement.cached_experts for size, count in moved if count)
        borrowed = max(size // count * ceil_div(count, BORROWED_SHARE) if count else 0 for size, count in moved)
        buffers = (0 if lent_slots(moved, placement) else 2 * max(size for size, _ in moved)) + (cache or borrowed)
        return Needs(self._total - host + (0 if self._is_unified else buffers), host)

    def fit(self, gpu_bytes: int, host_bytes: int) -> Placement | None:
        """Experts leave first, and then whole layers."""
        fitting = (
            placement
            for placement in self._from_least_to_most_on_the_host()
            if (needs := self.needs(placement)).gpu <= gpu_bytes and needs.host <= host_bytes
        )
        least = next(fitting, None)
        if not least or least.host_layers or self._is_unified:
            return least
        # More layers with a cache each take the same GPU memory, and text chooses some experts much more than others.
        # But each such layer also waits for the CPU's answer, which takes about 60 µs.
        for layers in range(
            min(ceil_div(3 * least.host_expert_layers, 2), self.layers), least.host_expert_layers - 1, -1
        ):
            for cached in range(self.experts - 1, 0, -1):
                needs = self.needs(caching := Placement(0, layers, cached))
                if needs.gpu <= gpu_bytes and needs.host <= host_bytes:
                    return caching
        return least

    def in_words(self, placement: Placement) -> str:
        needs, layers = self.needs(placement), max(placement.host_layers, placement.host_expert_layers)
        parts = [f"the matrices of {placement.host_layers} layers"] if placement.host_layers else []
        parts += [f"the experts of {layers} layers"] if self.experts and layers > placement.host_layers else []
        cache = f", with a cache of {placement.cached_experts} of each such layer's {self.experts} experts"
        cache += ", and of more while chats are short" if placement.is_elastic else ""
        return (
            f"{in_words(needs.host)} in host memory: {' and '.join(parts)}, of {self.layers}; "
            f"{in_words(needs.gpu)} on the GPU{cache if placement.cached_experts else ''}"
        )

    def clamped(self, placement: Placement) -> Placement:
        """Without what the model lacks."""
        counts = (min(count, self.layers) for count in (placement.host_layers, placement.host_expert_layers))
        clamped = replace(placement, host_layers=next(counts), host_expert_layers=next(counts))
        clamped = clamped if self.experts else replace(clamped, host_expert_layers=0)
        return clamped if self.needs(clamped).host else Placement()

    def _from_least_to_most_on_the_host(self) -> Iterator[Placement]:
        counts = range(1, self.layers + 1)
        yield Placement()
        yield from (Placement(0, layers) for layers in counts if self.experts)
        yield from (Placement(layers, self.layers if self.experts else 0) for layers in counts)


def lent_slots(modules: Sequence[tuple[int, int]], placement: Placement) -> int:
    """The slots of each layer's cache that hold the two buffers of a prompt's weights, or 0 if those need their own.

    `modules` has the bytes and the count of experts of each one on the host. They must all be streamed in the same
    steps, so that none uses its cache while another overwrites it.
    """
    counts = {count for _, count in modules}
    if len(counts) > 1 or 0 in counts:
        return 0
    slot_bytes = sum(size // count for size, count in modules)
    slots = ceil_div(2 * max(size for size, _ in modules), slot_bytes)
    return slots if slots <= min(placement.cached_experts, *counts) else 0


def expert_count(module: Linear | Experts) -> int:
    """0 for a plain matrix."""
    return len(module.down.weight) if isinstance(module, Experts) else 0


def moves_embeddings(decoder: Decoder) -> bool:
    """A step reads a row for each token, which the bus hardly notices. A table that is the output matrix too stays."""
    return not decoder.config.tied_embeddings
