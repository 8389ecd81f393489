"""A `sparse_attention` call, checked."""

from dataclasses import dataclass
from typing import Any

from tilewave.errors import InvalidValueError
from tilewave.runtime.arguments import number, within
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, FP8, INDICES, Tensors, TensorSpec

MAX_HEAD_SIZE = 576
MAX_ROWS = 2**24  # queries x heads
MAX_SLOTS = 2**31 - 1


@dataclass(frozen=True)
class SparseAttention:
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    slots: TensorSpec
    scale: float
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def group(self) -> int:
        """The query heads of each KV head."""
        return self.q.shape[1] // self.kv_heads

    @property
    def slot_count(self) -> int:
        return self.k.shape[0] * self.k.shape[1]


def check(buffers: TensorSpecs, scale: Any) -> SparseAttention:
    q = buffers["q"].expect(FLOATS, "tokens", "heads", "head_size")
    tokens, heads, size = q.shape
    k = buffers["k_cache"].expect_cache([q.dtype, FP8], "pages", "page_size", "kv_heads", size)
    v = buffers["v_cache"].expect_cache([q.dtype, FP8], *k.shape[:3], "value_size")
    if not k.shape[2] or heads % k.shape[2]:
        raise InvalidValueError(f"q has {heads} heads; that must be a whole multiple of k_cache's {k.shape[2]}")
    for cache in (k, v):
        if not 0 < cache.shape[3] <= MAX_HEAD_SIZE or not 0 < cache.shape[0] * cache.shape[1] <= MAX_SLOTS:
            raise InvalidValueError(
                f"{cache.name} has shape {list(cache.shape)}; the limits are a head size from 1 to {MAX_HEAD_SIZE}, "
                f"and from 1 to {MAX_SLOTS} tokens"
            )
    if tokens * heads > MAX_ROWS:
        raise InvalidValueError(f"q has shape {list(q.shape)}; the limit is {MAX_ROWS} tokens x heads")
    slots = buffers["slots"].expect(INDICES, tokens, "keys")
    out = TensorSpec.new("out", (tokens, heads, v.shape[3]), q.dtype)
    return SparseAttention(q, k, v, slots, size**-0.5 if scale is None else number("scale", scale), out)


def check_values(problem: SparseAttention, tensors: Tensors) -> None:
    within("slots", tensors["slots"], -1, problem.slot_count - 1)
