"""The `triton` back end of the cache writers: one kernel rotates Q and K and stores K and V."""

import triton
import triton.language as tl

from tilewave.ops.cache.problem import Store, Write
from tilewave.ops.rope.portable import WARPS, Move, Turning, cos_sin, head_grid, move, move_heads, turning
from tilewave.runtime.buffer import Buffer
from tilewave.runtime.device import Rows, entries, follow_previous_kernel, row_start, scaled
from tilewave.runtime.launch import Launch, Plan, options
from tilewave.target import Target


def plan(problem: Write, target: Target) -> Plan:
    q, k, v, rotation = problem.q, problem.k, problem.v, problem.rotation
    sources = [source for source in (q, k.source, v and v.source) if source]
    heads, size = (max(source.shape[axis] for source in sources) for axis in (1, 2))
    grid, step = head_grid(problem.slots.numel, heads, size, target)
    arguments = (
        q and move(q, problem.results[0], rotation),
        move(k.source, k.cache, rotation),
        v and move(v.source, v.cache, None),
        _divisor(k),
        _divisor(v),
        rotation and turning(rotation),
        entries(problem.slots),
        problem.slot_count,
        problem.page_size,
        step,
        target.overlaps_launches,
    )
    return Plan(
        [Launch("write", write, grid, arguments, options(target, WARPS), f"{step} heads a step, {WARPS} warps")]
    )


def _divisor(store: Store | None) -> tuple[float | None, Buffer | None]:
    divides = store and (store.scale != 1 or store.scale_tensor)
    return (store.scale, store.scale_tensor) if store and divides else (None, None)


@triton.jit
def _store(
    move: Move, scale: tl.tuple, token: tl.tuple, slot: tl.tuple, turning: Turning, angles: tl.tuple, STEP: tl.constexpr
) -> None:
    if scale[0] is None:
        move_heads(move, token, slot, turning, angles, None, STEP)
    else:
        move_heads(move, token, slot, turning, angles, scaled(scale[0], scale[1]), STEP)


@triton.jit
def write(
    q: Move,
    k: Move,
    v: Move,
    k_scale: tl.tuple,
    v_scale: tl.tuple,
    turning: Turning,
    slots: Rows,
    slot_count: tl.tensor,
    page_size: tl.tensor,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    token = (tl.program_id(0),)
    slot = tl.load(row_start(slots, token))
    angles = ()
    if q is not None:
        angles = cos_sin(turning, token)
        move_heads(q, token, token, turning, angles, None, STEP)
    if (slot >= 0) & (slot < slot_count):
        place = (slot // page_size, slot % page_size)
        _store(k, k_scale, token, place, turning, angles, STEP)
        if v is not None:
            _store(v, v_scale, token, place, turning, angles, STEP)
