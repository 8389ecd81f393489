"""The `triton` back end of the cache writers: one kernel rotates Q and K and stores K and V."""

import math

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, row_start
from tilewave.kernels.numbers import decode, encode
from tilewave.kernels.overlap import pdl_pass, prefetch_gains
from tilewave.kernels.quantize import store_blocks
from tilewave.ops.cache.problem import Store, Write
from tilewave.ops.rope.portable import (
    WARPS,
    Divisor,
    Move,
    RopeArgs,
    cos_sin,
    divided,
    find_heads,
    head_grid,
    move,
    move_heads,
    read_heads,
    rope_args,
)
from tilewave.runtime.launch import Launch, Plan, options, power_of_two
from tilewave.runtime.tensor_spec import QTensorSpec
from tilewave.target import Target


def plan(problem: Write, target: Target) -> Plan:
    q, k, v, rotation = problem.q, problem.k, problem.v, problem.rotation
    sources = [source for source in (q, problem.q_latent, k.source, v and v.source) if source]
    heads, size = (max(source.shape[axis] for source in sources) for axis in (1, 2))
    grid, step = head_grid(problem.slots.numel, heads, size, target)
    widths = _quantized_width(k), _quantized_width(v)
    arguments = (
        problem.q_latent and move(problem.q_latent, problem.results[0], None),
        q and move(q, problem.results[0], rotation, problem.q_norm, problem.epsilon),
        move(k.source, k.cache, rotation, problem.k_norm, problem.epsilon),
        v and move(v.source, v.cache, None, problem.v_norm, problem.epsilon),
        _divisor(k),
        _divisor(v),
        rotation and rope_args(rotation),
        entries(problem.slots),
        problem.slot_count,
        problem.page_size,
        step,
        *widths,
        target.has_pdl,
    )
    apart = (
        q is not None and math.prod(grid) <= target.processors
    )  # few tokens take less time with Q, K and V side by side
    settings = options(target, WARPS)
    if any(widths):  # a fused multiply-add would change some codes from ggml's
        settings = options(target, WARPS, resident=4) | {"enable_fp_fusion": False}
    return Plan(
        [Launch("write", write, (*grid, 3 if apart else 1), arguments, settings, f"{step} heads a step, {WARPS} warps")]
    )


def _quantized_width(store: Store | None) -> int:
    """A power of two that covers a head on its way to a quantized cache, or else 0."""
    return power_of_two(store.source.shape[2]) if store and isinstance(store.cache, QTensorSpec) else 0


def _divisor(store: Store | None) -> Divisor:
    divides = store and (store.scale != 1 or store.scale_tensor)
    return Divisor(store.scale, entries(store.scale_tensor)) if store and divides else Divisor(None, None)


@triton.jit
def _quantize_heads(
    move: Move,
    token: tl.tuple,
    slot: tl.tuple,
    rotary: RopeArgs,
    divisor: Divisor,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`move_heads` for a cache of blocks. A block needs all its channels at once, so each one fetches its partner."""
    channel = tl.arange(0, WIDTH)
    if move.rotated > 0:
        if rotary.neighbours:
            pair, partner, leads = channel // 2, channel ^ 1, channel % 2 == 0
        else:
            leads = channel < rotary.pairs
            pair = tl.where(leads, channel, channel - rotary.pairs)
            partner = tl.where(leads, channel + rotary.pairs, pair)
        cos, sin = cos_sin(rotary, token, pair[None, :])
        sin = tl.where(leads[None, :], -sin, sin)
    for first in range(tl.program_id(1) * STEP, move.heads, tl.num_programs(1) * STEP):
        head = first + tl.arange(0, STEP)
        source = find_heads(move, token, head)
        x = read_heads(move, source, channel, move.size)
        if move.rotated > 0:
            turned = x * cos + read_heads(move, source, partner, move.size) * sin
            # Rounded as `rope` would round it, so that the cache is the same with one call or two.
            turned = decode(encode(turned, move.source.base.dtype.element_ty), tl.float32)
            x = tl.where((channel < move.rotated)[None, :], turned, x)
        store_blocks(move.destination, slot + (head,), head < move.heads, move.size, divided(move, x, divisor, head))


@triton.jit
def _store(
    move: Move,
    divisor: Divisor,
    token: tl.tuple,
    slot: tl.tuple,
    rotary: RopeArgs,
    angles: tl.tuple,
    STEP: tl.constexpr,
    QUANTIZED_WIDTH: tl.constexpr,
) -> None:
    if QUANTIZED_WIDTH > 0:
        _quantize_heads(move, token, slot, rotary, divisor, STEP, QUANTIZED_WIDTH)
    else:
        move_heads(move, token, slot, rotary, angles, divisor, STEP)


@triton.jit
def write(
    q_latent: Move,
    q: Move,
    k: Move,
    v: Move,
    k_scale: Divisor,
    v_scale: Divisor,
    rotary: RopeArgs,
    slots: Rows,
    slot_count: tl.tensor,
    page_size: tl.tensor,
    STEP: tl.constexpr,
    K_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    if q is not None:
        prefetch_gains(q.norm, q.size, USE_PDL and q.norm_block > 0)
    prefetch_gains(k.norm, k.size, USE_PDL and k.norm_block > 0)
    if v is not None:
        prefetch_gains(v.norm, v.size, USE_PDL and v.norm_block > 0)
    pdl_pass(USE_PDL)
    token = (tl.program_id(0),)
    slot = tl.load(row_start(slots, token))
    part, together = tl.program_id(2), tl.num_programs(2) == 1
    angles = ()
    if q is not None:
        angles = cos_sin(rotary, token, tl.arange(0, rotary.pair_block)[None, :])
        if part == 0:
            if q_latent is not None:
                move_heads(q_latent, token, token, rotary, angles, Divisor(None, None), STEP)
            OFFSET: tl.constexpr = 0 if q_latent is None else q_latent.size
            move_heads(q, token, token, rotary, angles, Divisor(None, None), STEP, OFFSET)
    if (slot >= 0) & (slot < slot_count):
        place = (slot // page_size, slot % page_size)
        if together | (part == 1):
            _store(k, k_scale, token, place, rotary, angles, STEP, K_WIDTH)
        if v is not None and together | (part == 2):
            _store(v, v_scale, token, place, rotary, angles, STEP, V_WIDTH)
