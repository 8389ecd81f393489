"""The `triton` back end: launches of the portable kernel."""

from typing import Any

import triton.language as tl

from tilewave.kernels.addressing import rows
from tilewave.kernels.dequantize import stored
from tilewave.ops.attention import planning, tiles
from tilewave.ops.attention.flash import Head, Inputs, Pages, flash
from tilewave.ops.attention.problem import Attention
from tilewave.runtime.compat import compiler
from tilewave.runtime.launch import Launch, LoopWork, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import QTensorSpec
from tilewave.target import Target

_SHORT_STEPS = 4  # with no more steps than this for each program, a pipeline never fills
_HIDDEN_ROWS = 128  # with the 192 of head size 64, two tiles of decode are faster


def plan(problem: Attention, target: Target) -> Plan:
    return plan_with(kernel("prefill", problem, target, tiles.choose(problem, target).prefill), problem, target)


def plan_with(prefill: planning.Kernel, problem: Attention, target: Target) -> Plan:
    """A plan whose decode kernel is the portable one."""
    chosen = tiles.choose(problem, target)
    decode = kernel("decode", problem, target, chosen.decode)
    # A second tile of decode reads all keys again. Hopper's prefill reads them once, and its rows hide behind that.
    limit = decode.rows if prefill.persistent and prefill.rows <= _HIDDEN_ROWS else planning.DECODE_ROWS
    if chosen.short_decode is None or problem.batch_invariant:
        return planning.plan(problem, target, decode, prefill, decode_rows=limit)
    short = kernel("short_decode", problem, target, chosen.short_decode)
    keys = problem.batch * problem.kv_heads * problem.max_keys
    if keys <= _SHORT_STEPS * short.keys * short.resident * target.processors:
        return planning.plan(problem, target, short, prefill, idle=decode)
    return planning.plan(problem, target, decode, prefill, idle=short, decode_rows=limit)


def kernel(name: str, problem: Attention, target: Target, tile: tiles.Tile) -> planning.Kernel:
    main, tail = cut_head(problem.head_size, least=16)
    value_block = min(max(16, power_of_two(problem.value_size)), tile.values)
    chunk = min(tile.chunk, main)
    # Looking up the pages takes a stage of the pipeline for each one that holds keys.
    stages = 2 * tile.stages - 1 if problem.layout == "paged" else tile.stages
    v_is_main = problem.v_in_k and not chunk and problem.value_size <= main == value_block
    early = (
        problem.shares_schedule
        and target.has_pdl
        and not problem.quantized
        and main >= 32
        and not compiler.INTERPRETING
    )
    head = Head(
        size=tl.constexpr(problem.head_size),
        main=tl.constexpr(main),
        tail=tl.constexpr(tail),
        chunk=tl.constexpr(chunk),
        value_size=tl.constexpr(problem.value_size),
        value_block=tl.constexpr(value_block),
        v_is_main=tl.constexpr(v_is_main),
        streamed=tl.constexpr(name == "short_decode"),  # a long decode would take 2 to 4% longer
        k_quantized=tl.constexpr(isinstance(problem.k, QTensorSpec)),
        v_quantized=tl.constexpr(isinstance(problem.v, QTensorSpec)),
        dealt=tl.constexpr(name == "decode" and not chunk and tiles.deals(problem, target)),
        early=tl.constexpr(early),
    )
    inputs = Inputs(rows(problem.q), stored(problem.k), stored(problem.v), pages(problem))
    values = min(value_block, problem.value_size)
    key_bytes = problem.head_size * problem.k.value_bytes + values * problem.v.value_bytes * (not problem.v_in_k)
    operations = 2 * tile.rows * tile.keys * (problem.head_size + values)
    step = LoopWork(operations, tile.keys * key_bytes * (name != "prefill"), ceil_div(problem.head_size, chunk or 1))

    def launch(share: planning.Share) -> Launch:
        grid = (share.work.capacity * problem.kv_heads, ceil_div(problem.value_size, value_block))
        arguments = (inputs, share.results, share.batch, share.work, share.scoring, head, tile.rows, tile.keys)
        return Launch(
            name,
            flash,
            grid,
            (*arguments, target.has_pdl),
            options(target, tile.warps, stages, tile.resident),
            str(tile),
            multiplies=problem.q.dtype.itemsize == 2,
            step=step,
        )

    return planning.Kernel(tile.rows, tile.keys, tile.resident, launch)


def pages(problem: Attention) -> Any:
    if problem.block_table is None:
        return None
    return Pages(rows(problem.block_table, vector=1), problem.k.shape[0], tl.constexpr(problem.k.shape[1]))


def cut_head(size: int, least: int) -> tuple[int, int]:
    """Two powers of two, each `least` or more, that cover a head with little padding. The second may be 0."""
    whole = max(least, power_of_two(size))
    tail = max(least, power_of_two(size - whole // 2))
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)
