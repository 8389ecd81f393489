"""The `triton` back end of the cache writers: one kernel rotates Q and K and stores K and V."""

import triton
import triton.language as tl

from tilewave.ops.cache.problem import Store, Write
from tilewave.ops.rope.portable import WARPS, Move, Turning, cos_sin, head_grid, move, move_heads, turning
from tilewave.runtime.blocks import store_blocks
from tilewave.runtime.buffer import Blocks, Buffer
from tilewave.runtime.device import Rows, decode, encode, entries, follow_previous_kernel, load_rows, row_start, scaled
from tilewave.runtime.launch import Launch, Plan, options, power_of_two
from tilewave.target import Target


def plan(problem: Write, target: Target) -> Plan:
    q, k, v, rotation = problem.q, problem.k, problem.v, problem.rotation
    sources = [source for source in (q, k.source, v and v.source) if source]
    heads, size = (max(source.shape[axis] for source in sources) for axis in (1, 2))
    grid, step = head_grid(problem.slots.numel, heads, size, target)
    widths = _packed_width(k), _packed_width(v)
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
        *widths,
        target.overlaps_launches,
    )
    settings = options(target, WARPS)
    if any(widths):  # a fused multiply-add would change some codes from ggml's
        settings = options(target, WARPS, resident=4) | {"enable_fp_fusion": False}
    return Plan([Launch("write", write, grid, arguments, settings, f"{step} heads a step, {WARPS} warps")])


def _packed_width(store: Store | None) -> int:
    """A power of two that covers a head on its way to a quantized cache, or else 0."""
    return power_of_two(store.source.shape[2]) if store and isinstance(store.cache, Blocks) else 0


def _divisor(store: Store | None) -> tuple[float | None, Buffer | None]:
    divides = store and (store.scale != 1 or store.scale_tensor)
    return (store.scale, store.scale_tensor) if store and divides else (None, None)


@triton.jit
def _quantize_heads(
    move: Move,
    token: tl.tuple,
    slot: tl.tuple,
    turning: Turning,
    divisor: tl.tensor,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`move_heads` for a cache of blocks. A block needs all its channels at once, so each one fetches its partner."""
    channel = tl.arange(0, WIDTH)
    if move.rotated > 0:
        if turning.neighbours:
            pair, partner, leads = channel // 2, channel ^ 1, channel % 2 == 0
        else:
            leads = channel < turning.pairs
            pair = tl.where(leads, channel, channel - turning.pairs)
            partner = tl.where(leads, channel + turning.pairs, pair)
        cos, sin = cos_sin(turning, token, pair[None, :])
        sin = tl.where(leads[None, :], -sin, sin)
    for first in range(tl.program_id(1) * STEP, move.heads, tl.num_programs(1) * STEP):
        head = first + tl.arange(0, STEP)
        starts, valid = row_start(move.source, token + (head,)), head < move.heads
        x = decode(load_rows(move.source, starts, valid, channel, move.size), tl.float32)
        if move.rotated > 0:
            turned = x * cos + decode(load_rows(move.source, starts, valid, partner, move.size), tl.float32) * sin
            # Rounded as `rope` would round it, so that the cache is the same with one call or two.
            turned = decode(encode(turned, move.source.base.dtype.element_ty), tl.float32)
            x = tl.where((channel < move.rotated)[None, :], turned, x)
        if divisor is not None:
            x = tl.div_rn(x, divisor)
        store_blocks(move.destination, slot + (head,), valid, move.size, x)


@triton.jit
def _store(
    move: Move,
    scale: tl.tuple,
    token: tl.tuple,
    slot: tl.tuple,
    turning: Turning,
    angles: tl.tuple,
    STEP: tl.constexpr,
    PACKED_WIDTH: tl.constexpr,
) -> None:
    if scale[0] is None:
        divisor: tl.constexpr = None
    else:
        divisor = scaled(scale[0], scale[1])
    if PACKED_WIDTH > 0:
        _quantize_heads(move, token, slot, turning, divisor, STEP, PACKED_WIDTH)
    else:
        move_heads(move, token, slot, turning, angles, divisor, STEP)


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
    K_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    token = (tl.program_id(0),)
    slot = tl.load(row_start(slots, token))
    angles = ()
    if q is not None:
        angles = cos_sin(turning, token, tl.arange(0, turning.pair_block)[None, :])
        move_heads(q, token, token, turning, angles, None, STEP)
    if (slot >= 0) & (slot < slot_count):
        place = (slot // page_size, slot % page_size)
        _store(k, k_scale, token, place, turning, angles, STEP, K_WIDTH)
        if v is not None:
            _store(v, v_scale, token, place, turning, angles, STEP, V_WIDTH)
