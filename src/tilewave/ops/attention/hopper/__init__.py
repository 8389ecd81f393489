"""The `hopper` back end: a warp-specialised Gluon kernel on TMA and wgmma, for sm_90.

It takes prefill, and decode from a latent cache. Other decode is bound by reading the cache, which the portable kernel
already does at full speed, so that kernel runs beside it. With a quantized cache the roles turn round: `quantized`
decodes, beside the portable prefill.
"""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tilewave.kernels.addressing import rows
from tilewave.ops.attention import planning, portable, tiles
from tilewave.ops.attention.hopper import quantized
from tilewave.ops.attention.hopper.kernel import flash_hopper
from tilewave.ops.attention.hopper.pipeline import COLUMNS, CONSUMER_ROWS, Shape
from tilewave.ops.attention.problem import Attention
from tilewave.runtime.compat import compiler
from tilewave.runtime.compat.gluon import swizzled
from tilewave.runtime.launch import Launch, Plan, options, power_of_two
from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.target import KIB, Target

L2_BYTES = 32 * 2**20  # of the card's 50 MB, what keys and values can count on
_BARRIER_BYTES = 2 * KIB


@dataclass(frozen=True)
class Pipeline:
    consumers: int
    keys: int
    stages: int
    overlap: bool = True


def declines(problem: Attention, target: Target) -> str:
    if target.capability != 90:
        return f"it needs sm_90, and this is {target.name}"
    if problem.q.dtype.itemsize != 2:
        return "it takes float16 and bfloat16 only"
    if bias := problem.alibi_slopes or problem.mask:
        return f"it takes no {bias.name} tensor"
    if problem.quantized:
        return quantized.declines(problem)
    if problem.k_scale_tensor:
        return "it takes no k_scale tensor with a 16-bit cache"
    if min(problem.head_size, problem.value_size) < 64 or problem.value_size > 512:
        return "it takes head sizes from 64, and value sizes from 64 to 512"
    if problem.layout == "paged" and problem.k.shape[1] % 8:
        return "it takes pages of a multiple of 8 tokens"
    for buffer in (problem.q, problem.k, problem.v, problem.out):
        if not (buffer.aligned and buffer.vector == 8 and buffer.strides[-1] == 1):
            return f"the rows of {buffer.name} are not contiguous and aligned to 16 bytes"
    for buffer in (problem.k, problem.v):
        if any(stride == 0 and size > 1 for size, stride in zip(buffer.shape, buffer.strides, strict=True)):
            return f"{buffer.name} is an expanded view, which TMA cannot describe"
    if problem.k.numel == 0 or problem.max_keys == 0:
        return "there are no keys for TMA to describe"
    if choose(problem, target).stages == 0:
        return f"head sizes {problem.head_size}/{problem.value_size} do not fit in shared memory"
    return ""


class Cuts(NamedTuple):
    """How the channels are cut, since a tile's sides are powers of two. `Shape` describes the fields."""

    main: int
    tail: int
    tail_used: int
    value_main: int
    value_tail: int
    v_is_main: bool

    @property
    def keys(self) -> int:
        return self.main + self.tail

    @property
    def values(self) -> int:
        return self.value_main + self.value_tail


def _cuts(problem: Attention) -> Cuts:
    main, tail_used = portable.cut_head(problem.head_size, least=16)
    value_main, value_tail = portable.cut_head(problem.value_size, least=COLUMNS.value)
    if problem.value_size > 256:  # two consumers take half each
        value_main, value_tail = power_of_two(problem.value_size), 0
    tail = tail_used and max(tail_used, COLUMNS.value)
    return Cuts(main, tail, tail_used, value_main, value_tail, problem.v_in_k and value_main == main > 256)


def choose(problem: Attention, target: Target) -> Pipeline:
    cuts = _cuts(problem)
    keys = 128 if cuts.values <= 128 and cuts.keys <= 192 else 64
    q_rows = 64 if cuts.values > 256 else 128
    room = target.shared_bytes - _BARRIER_BYTES - 2 * q_rows * (cuts.keys + (keys if cuts.values > 256 else 0))
    stages = min(2, room // (2 * keys * (cuts.keys + (0 if cuts.v_is_main else cuts.values))))
    # This size is bound by the softmax, which a third consumer hides better than overlap does.
    if cuts.keys == cuts.values == 64 and _three_consumers_fit(problem):
        return Pipeline(3, keys, 3, overlap=False)
    needs_registers = cuts.v_is_main or problem.softcap or (problem.tree_mask and cuts.values == 256)
    return Pipeline(2, keys, stages, overlap=not needs_registers)


def _three_consumers_fit(problem: Attention) -> bool:
    """They leave no register to spare, and from 3.9 on Triton needs a few more for these options."""
    small_pages = problem.layout == "paged" and problem.k.shape[1] % 16
    return compiler.VERSION.startswith(("3.6.", "3.8.")) or not (problem.softcap or problem.tree_mask or small_pages)


def plan(problem: Attention, target: Target) -> Plan:
    if problem.quantized:
        prefill = portable.kernel("prefill", problem, target, tiles.choose(problem, target).prefill)
        return planning.plan(problem, target, quantized.kernel(problem, target), prefill)
    pipeline = choose(problem, target)
    prefill = _kernel("hopper_prefill", problem, target, pipeline)
    if _cuts(problem).v_is_main:
        return planning.plan(problem, target, _kernel("hopper_decode", problem, target, pipeline), prefill)
    return portable.plan_with(prefill, problem, target)


def _kernel(name: str, problem: Attention, target: Target, pipeline: Pipeline) -> planning.Kernel:
    cuts = _cuts(problem)
    share_rows, keys = cuts.values > 256, pipeline.keys
    tile_rows = CONSUMER_ROWS.value * (1 if share_rows else pipeline.consumers)
    box = gcd(keys, problem.k.shape[1]) if problem.layout == "paged" else keys
    constants = {
        "size": problem.head_size,
        **cuts._asdict(),
        "box": box,
        "width": min(cuts.value_main, 256),
        "rows": tile_rows,
        "share_rows": share_rows,
        "varlen_keys": problem.layout == "varlen",
        **vars(pipeline),
    }
    shape = Shape(**{field: gl.constexpr(value) for field, value in constants.items()})
    sources = (rows(problem.q), _descriptor(problem.k, box), _descriptor(problem.v, box), portable.pages(problem))

    # Where many tiles read the same keys, few enough heads run together for those keys to stay in L2.
    together = problem.kv_heads
    if problem.q.shape[0] * problem.q.shape[1] * problem.group >= 8 * tile_rows * problem.batch:
        head_bytes = 2 * problem.max_keys * (problem.head_size + problem.value_size)
        together = max(1, min(L2_BYTES // head_bytes, together))

    def launch(share: planning.Share) -> Launch:
        registers = 512 // (pipeline.consumers + 1) // 8 * 8
        return Launch(
            name,
            flash_hopper,
            (min(share.work.capacity * problem.kv_heads, target.processors),),
            (*sources, share.results, share.batch, share.work, share.scoring, together, shape),
            options(target, warps=4) | {"maxnreg": registers},
            f"{tile_rows} rows x {keys} keys, {pipeline.consumers} consumers, {pipeline.stages} stages",
            multiplies=True,
        )

    return planning.Kernel(tile_rows, keys, 1, launch, persistent=True)


def _descriptor(buffer: TensorSpec, box: int) -> Any:
    """K or V as [outer, head, token, channel]. TMA gives zeros for whatever a box holds beyond the tensor."""
    order = (0, 2, 1, 3)
    shape, strides = [buffer.shape[axis] for axis in order], [buffer.strides[axis] or 8 for axis in order]
    return TensorDescriptor(buffer, shape, strides, [1, 1, box, COLUMNS.value], swizzled(4))
