"""An attention call as one checked problem: dense, varlen and paged inputs are ways to address it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.runtime.arguments import integer, number, within
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, FP8, INDICES, Tensors, TensorSpec, format_name

Layout = Literal["dense", "varlen", "paged"]

MAX_HEAD_SIZE = 576
MAX_TOKENS = 2**28  # positions and window edges then fit in 32 bits
MAX_ROWS = 2**30  # query tokens x query heads
MAX_SPLITS = 256
UNBOUNDED = 2**30  # a window edge that hides nothing
SCHEDULE = ("decode table", "prefill table")  # what the `schedule` kernel writes


class Settings(NamedTuple):
    """The arguments that are not tensors, as the caller gave them."""

    layout: Layout
    causal: bool
    max_q_len: Any = None
    scale: Any = None
    window: Any = (-1, -1)
    k_scale: Any = 1.0
    v_scale: Any = 1.0
    softcap: Any = 0.0
    return_lse: bool = False
    num_splits: Any = None
    batch_invariant: bool = False
    v_starts_at_k: bool = False
    shares_schedule: bool = False  # with the other layers of a model's step


@dataclass(frozen=True)
class Attention:
    """q, k, v and out are [outer, token, head, channel]. `outer` is the sequence, the page, or 1 for varlen tokens."""

    layout: Layout
    batch: int
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    out: TensorSpec
    lse: TensorSpec | None  # [outer, token, head]
    block_table: TensorSpec | None
    cu_seqlens_q: TensorSpec | None
    cu_seqlens_k: TensorSpec | None
    seq_lens: TensorSpec | None
    q_start: TensorSpec | None
    kv_start: TensorSpec | None
    mask: TensorSpec | None  # [B, Hq, Sq, Sk]
    tree_mask: TensorSpec | None  # [outer, token, new token]
    alibi_slopes: TensorSpec | None  # [B, Hq]
    sinks: TensorSpec | None
    k_scale_tensor: TensorSpec | None  # [Hkv]
    v_scale_tensor: TensorSpec | None
    results: list[TensorSpec]
    max_keys: int  # the most that one sequence can have
    max_q_len: int | None
    left: int
    right: int
    scale: float  # includes a k_scale that is a number
    v_scale: float
    softcap: float
    num_splits: int | None
    batch_invariant: bool
    v_in_k: bool  # V is K's leading channels
    out_is_new: bool  # and not the caller's
    shares_schedule: bool
    scheduled: bool  # an earlier call's schedule is among the tensors

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q.shape[2] // self.kv_heads

    @property
    def head_size(self) -> int:
        return self.q.shape[3]

    @property
    def value_size(self) -> int:
        return self.v.shape[3]

    @property
    def quantized(self) -> bool:
        """Whether K or V is FP8 or a QTensor."""
        return 1 in (self.k.dtype.itemsize, self.v.dtype.itemsize)

    @property
    def varlen_queries(self) -> bool:
        return self.cu_seqlens_q is not None


def check(buffers: TensorSpecs, settings: Settings) -> Attention:
    layout, given = settings.layout, dict(buffers)
    q, k, v = _check_qkv(given, layout)
    heads = q.shape[-2]
    out = given.pop("out", None) or TensorSpec.new("out", (*q.shape[:-1], v.shape[-1]), q.dtype)
    out.expect([q.dtype], *q.shape[:-1], v.shape[-1]).writable()
    lse = TensorSpec.new("lse", q.shape[:-1], torch.float32) if settings.return_lse else None
    results = [out, lse] if lse else [out]

    batch = q.shape[0]
    if cu_q := given.get("cu_seqlens_q"):
        batch = cu_q.expect(INDICES, "batch + 1").shape[0] - 1
        if batch < 0:
            raise InvalidValueError("cu_seqlens_q is empty; it must hold batch + 1 offsets, from 0")
    if layout != "dense":
        axis = 0 if cu_q else 1
        if tree := given.get("tree_mask"):
            given["tree_mask"] = tree.expect([torch.bool], q.shape[0], "new_tokens").unsqueeze(axis)
        q, out, lse = q.unsqueeze(axis), out.unsqueeze(axis), lse and lse.unsqueeze(axis)
    if layout == "varlen":
        given["cu_seqlens_k"].expect(INDICES, batch + 1)
        k, v = k.unsqueeze(0), v.unsqueeze(0)
    max_keys = k.shape[1]
    if layout == "paged":
        if k.shape[1] == 0:
            raise InvalidValueError(f"k_cache has shape {list(k.shape)}; its page size must be at least 1")
        table = given["block_table"].expect(INDICES, batch, "max_pages")
        max_keys = min(table.shape[1] * k.shape[1], MAX_TOKENS) if k.shape[0] else 0
    if max(q.shape[1], max_keys) > MAX_TOKENS or q.shape[0] * q.shape[1] * heads > MAX_ROWS:
        raise InvalidValueError(
            f"q has shape {list(buffers['q'].shape)} and k holds {max_keys} tokens; the limits are {MAX_TOKENS} tokens "
            f"and {MAX_ROWS} query tokens x heads"
        )
    _check_options(given, batch, heads, k.shape[2], q.shape[1], max_keys)

    left, right = _check_window(settings.window)
    scale = q.shape[3] ** -0.5 if settings.scale is None else number("scale", settings.scale)
    stored_alike = (k.strides, format_name(k)) == (v.strides, format_name(v))
    hint, splits = settings.max_q_len, settings.num_splits
    return Attention(
        layout=layout,
        batch=batch,
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        block_table=given.get("block_table"),
        cu_seqlens_q=given.get("cu_seqlens_q"),
        cu_seqlens_k=given.get("cu_seqlens_k"),
        seq_lens=given.get("seq_lens"),
        q_start=given.get("q_start"),
        kv_start=given.get("kv_start"),
        mask=given.get("mask"),
        tree_mask=given.get("tree_mask"),
        alibi_slopes=given.get("alibi_slopes"),
        sinks=given.get("sinks"),
        k_scale_tensor=given.get("k_scale"),
        v_scale_tensor=given.get("v_scale"),
        results=results,
        max_keys=max_keys,
        max_q_len=None if hint is None else integer("max_q_len", hint),
        left=left,
        right=0 if settings.causal else right,
        scale=scale * number("k_scale", settings.k_scale),
        v_scale=number("v_scale", settings.v_scale),
        softcap=number("softcap", settings.softcap, least=0),
        num_splits=None if splits is None else integer("num_splits", splits, least=1, most=MAX_SPLITS),
        batch_invariant=bool(settings.batch_invariant),
        v_in_k=settings.v_starts_at_k and stored_alike and v.shape[3] <= k.shape[3],
        out_is_new="out" not in buffers,
        shares_schedule=settings.shares_schedule,
        scheduled=SCHEDULE[0] in buffers,
    )


def _check_qkv(given: dict[str, TensorSpec], layout: Layout) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    q = given.pop("q")
    k, v = (given.pop("k_cache"), given.pop("v_cache")) if layout == "paged" else (given.pop("k"), given.pop("v"))
    q.expect(FLOATS, *(["batch"] if layout == "dense" else []), "tokens", "heads", "head_size")
    leading = {"dense": (q.shape[0], "keys"), "varlen": ("keys",), "paged": ("pages", "page_size")}[layout]
    k.expect_cache([q.dtype, FP8], *leading, "kv_heads", q.shape[-1])
    v.expect_cache([q.dtype, FP8], *k.shape[:-1], "value_size")
    for buffer in (q, v):
        size = buffer.shape[-1]
        if size % 8 or not 8 <= size <= MAX_HEAD_SIZE:
            raise InvalidValueError(
                f"{buffer.name} has head size {size}; it must be a multiple of 8 from 8 to {MAX_HEAD_SIZE}"
            )
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise InvalidValueError(f"q has {heads} heads; that must be a whole multiple of {k.name}'s {kv_heads} heads")
    return q, k, v


def _check_options(
    given: dict[str, TensorSpec], batch: int, heads: int, kv_heads: int, queries: int, keys: int
) -> None:
    for name, buffer in given.items():
        if name in ("seq_lens", "q_start", "kv_start"):
            buffer.expect(INDICES, batch)
        elif name == "sinks":
            buffer.expect(FLOATS, heads)
        elif name == "alibi_slopes":
            shape = (heads,) if buffer.ndim == 1 else (batch, heads)
            given[name] = buffer.expect(FLOATS, *shape).broadcast_to((batch, heads))
        elif name == "mask":
            given[name] = buffer.expect([torch.bool, *FLOATS]).broadcast_to((batch, heads, queries, keys))
        elif name in ("k_scale", "v_scale"):
            given[name] = buffer.for_each_head(kv_heads)


def _check_window(window: Any) -> tuple[int, int]:
    if not isinstance(window, tuple) or len(window) != 2:
        raise InvalidTypeError(f"window is {window!r}; it must be a pair (left, right), with -1 for unbounded")
    left, right = (integer("window", edge, least=-1) for edge in window)
    return UNBOUNDED if left < 0 else min(left, UNBOUNDED), UNBOUNDED if right < 0 else min(right, UNBOUNDED)


def check_values(problem: Attention, tensors: Tensors) -> None:
    """The checks that must wait for the device."""
    for name, total in (("cu_seqlens_q", problem.q.shape[1]), ("cu_seqlens_k", problem.k.shape[1])):
        if name in tensors:
            within(name, tensors[name], 0, total)
            if bool((tensors[name].diff() < 0).any()):
                raise InvalidValueError(f"{name} is {tensors[name].tolist()}; its offsets must not decrease")
    if "seq_lens" in tensors:
        within("seq_lens", tensors["seq_lens"], 0, problem.max_keys)
    if "kv_start" in tensors:
        within("kv_start", tensors["kv_start"], 0, MAX_TOKENS)
    if "block_table" in tensors:
        table, (pages, page_size) = tensors["block_table"], problem.k.shape[:2]
        in_use = torch.arange(table.shape[1], device=table.device) * page_size < tensors["seq_lens"][:, None]
        within("block_table", table[in_use], 0, pages - 1)
