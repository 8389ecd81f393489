"""The `cpu` back end of the cache writers."""

from dataclasses import replace
from typing import Any, NamedTuple

from tilewave.kernels.cpu import cache_rows, maths
from tilewave.ops.cache.problem import Store, Write
from tilewave.ops.rope.cpu import Angles, Frequencies, copy
from tilewave.ops.rope.problem import MAX_CHANNELS
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, QuantizedArray, as_float, from_float, local, vectors
from tilewave.runtime.cpu.ir import Value, each
from tilewave.runtime.cpu.tasks import CpuPlan, Share, over_rows


class Heads(NamedTuple):
    """Q, K or V, and where it goes."""

    source: Any
    norm: Any
    target: Any
    scale: Any = None  # a number, or one for each head


def plan(problem: Write) -> CpuPlan:
    def stored(store: Store, norm: Any = None) -> Heads:
        return Heads(store.source, norm, store.cache, store.scale_tensor or (None if store.scale == 1 else store.scale))

    q = problem.q and Heads(problem.q, problem.q_norm, problem.results[0])
    k, v = stored(problem.k, problem.k_norm), problem.v and stored(problem.v, problem.v_norm)
    tokens, frequencies = problem.slots.numel, problem.rotation and Frequencies.of(problem.rotation)
    size = sum(heads.source.numel for heads in (q, k, v) if heads) // max(tokens, 1)
    arguments = problem.slots, frequencies, float(problem.epsilon), problem.q_latent, q, k, v
    return CpuPlan([over_rows(write_kv, tokens, size, *arguments)])


def write_kv(
    item: Value,
    share: Share,
    slots: Array,
    frequencies: Frequencies | None,
    epsilon: Value,
    q_latent: Array | None,
    q: Heads | None,
    k: Heads,
    v: Heads | None,
) -> None:
    values, (pages, page_size) = local(MAX_CHANNELS), k.target.shape[:2]

    def load(heads: Heads, token: Value, head: Value, angles: Angles | None) -> None:
        row, size = heads.source[token, head], heads.source.shape[2]
        factor = maths.inverse_rms(row, size, epsilon) if heads.norm else None
        for lanes in vectors(size):
            values[lanes] = row[lanes] * factor * heads.norm[lanes] if heads.norm else row[lanes]
        if angles:
            angles.rotate(values)

    def store(heads: Heads, token: Value, slot: Value, angles: Angles | None) -> None:
        (_, count, size), dtype = heads.source.shape, heads.source.dtype
        for head in each(0, count):
            load(heads, token, head, angles)
            if angles and isinstance(heads.target, QuantizedArray) and dtype.itemsize == 2:
                for lanes in vectors(size):  # as if `rope` had been called first
                    values[lanes] = as_float(from_float(values[lanes], dtype), dtype)
            if heads.scale is not None:
                for lanes in vectors(size):
                    values[lanes] /= heads.scale[head] if isinstance(heads.scale, Array) else heads.scale
            cache_rows.write(values, size, heads.target, (slot // page_size, slot % page_size, head))

    for token in share.of(item):
        angles, slot = frequencies and Angles(frequencies, (token,)), slots[token]
        if q:
            for head in each(0, q.source.shape[1]):
                load(q, token, head, angles)
                row = q.target[token, head]
                if q_latent:
                    copy(q_latent[token, head], row, q_latent.shape[2])
                    row = replace(row, address=row.at(q_latent.shape[2]))
                copy(values, row, q.source.shape[2])
        with ir.when((slot >= 0) & (slot < pages * page_size)):
            store(k, token, slot, angles)
            if v:
                store(v, token, slot, None)
