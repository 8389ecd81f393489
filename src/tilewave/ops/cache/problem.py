"""A write to the paged cache, with or without a rotation, checked."""

from dataclasses import dataclass
from typing import Any

from tilewave.errors import InvalidValueError
from tilewave.ops.rope.problem import MAX_CHANNELS, Rotation, check_rotation
from tilewave.ops.rope.spec import Rope
from tilewave.runtime.arguments import number, within
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, FP8, INDICES, Tensors, TensorSpec


@dataclass(frozen=True)
class Store:
    """K or V on its way to a cache, which holds the values divided by the scale."""

    source: TensorSpec
    cache: TensorSpec
    scale: float
    scale_tensor: TensorSpec | None  # [Hkv]


@dataclass(frozen=True)
class Write:
    slots: TensorSpec
    k: Store
    v: Store | None
    q: TensorSpec | None
    rotation: Rotation | None
    results: list[TensorSpec]  # the rotated q, if there is one
    q_norm: TensorSpec | None = None  # the weights of an RMS norm of each head, before the rotation
    k_norm: TensorSpec | None = None
    v_norm: TensorSpec | None = None
    epsilon: float = 0.0
    q_latent: TensorSpec | None = None  # channels that come before the rotated q's in the result

    @property
    def latent_size(self) -> int:
        return self.q_latent.shape[2] if self.q_latent else 0

    @property
    def page_size(self) -> int:
        return self.k.cache.shape[1]

    @property
    def slot_count(self) -> int:
        return self.k.cache.shape[0] * self.page_size


def check(buffers: TensorSpecs, settings: tuple[Rope | None, Any, Any, float]) -> Write:
    spec, k_scale, v_scale, epsilon = settings
    tokens, heads, size = buffers["k"].expect(FLOATS, "tokens", "kv_heads", "head_size").shape
    k, v = _check_store(buffers, "k", k_scale, "pages", "page_size"), None
    if ("v" in buffers) != ("v_cache" in buffers):
        raise InvalidValueError("one of v and v_cache is None; give both, or neither for a latent cache")
    if "v" in buffers:
        buffers["v"].expect(FLOATS, tokens, heads, "value_size")
        v = _check_store(buffers, "v", v_scale, *k.cache.shape[:2])
    slots = buffers["slots"].expect(INDICES, tokens)
    if spec is None:
        return Write(slots, k, v, None, None, [])
    q = buffers["q"].expect([k.source.dtype], tokens, "heads", size)
    latent = buffers["q_latent"].expect([q.dtype], *q.shape[:2], "latent_size") if "q_latent" in buffers else None
    results = [TensorSpec.new("out", (*q.shape[:2], size + (latent.shape[2] if latent else 0)), q.dtype)]
    q_norm, k_norm, v_norm = (
        buffers[f"{name}_norm"].expect(FLOATS, buffers[name].shape[2]) if f"{name}_norm" in buffers else None
        for name in "qkv"
    )
    return Write(slots, k, v, q, check_rotation(buffers, q, spec), results, q_norm, k_norm, v_norm, epsilon, latent)


def _check_store(buffers: TensorSpecs, name: str, scale: Any, *pages: int | str) -> Store:
    source, scale_tensor = buffers[name], buffers.get(f"{name}_scale")
    cache = buffers[f"{name}_cache"].expect_cache([*FLOATS, FP8], *pages, *source.shape[1:]).writable()
    if not 0 < source.shape[2] <= MAX_CHANNELS:
        raise InvalidValueError(f"{name} has head size {source.shape[2]}; it must be from 1 to {MAX_CHANNELS}")
    if number(f"{name}_scale", scale) == 0:
        raise InvalidValueError(f"{name}_scale is 0; {name} is divided by it, so it must not be")
    return Store(source, cache, float(scale), scale_tensor and scale_tensor.for_each_head(source.shape[1]))


def check_values(problem: Write, tensors: Tensors) -> None:
    slots = tensors["slots"]
    within("slots", slots, -1, problem.slot_count - 1)
    values, counts = slots[slots >= 0].unique(return_counts=True)
    if bool((counts > 1).any()):
        raise InvalidValueError(f"slots holds {int(values[counts > 1][0])} more than once; each token needs its own")
