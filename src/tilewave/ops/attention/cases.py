"""Attention cases. Slots that no query may see hold NaN, and pages are shuffled."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from tilewave.formats.qtensor import QTensor, each_plane, quantize
from tilewave.formats.table import named
from tilewave.ops.attention import attention, paged_attention, reference, varlen_attention
from tilewave.ops.attention.problem import Layout
from tilewave.ops.case import Random, Trial, nmse
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.tensor_spec import FP8, type_name

LIMITS = {torch.float16: 1e-6, torch.bfloat16: 1e-4, torch.float32: 1e-10}
LSE_LIMIT = 1e-10
_WHOLE_CHECK_SCORES = 2**26  # above this many, only the first, middle and last query of a sequence are checked


@dataclass(frozen=True)
class AttentionCase:
    layout: Layout
    lengths: tuple[tuple[int, int], ...]  # (queries, keys) of each sequence
    heads: int = 4
    kv_heads: int = 2
    size: int = 64
    value_size: int | None = None
    dtype: torch.dtype = torch.float16
    fp8: str = ""  # which of "k" and "v" are FP8 tensors
    formats: tuple[str, str] = ("", "")  # of K and V, where they are QTensors
    page_size: int = 16
    spare_pages: int = 2
    latent: bool = False  # V is a view of K
    heads_first: bool = False  # dense tensors are transposed views of [B, H, S, D]
    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    scale: float | None = None
    softcap: float = 0.0
    mask: Literal["", "boolean", "additive"] = ""
    mask_heads: int = 1
    tree: int = 0  # the columns of a tree mask
    alibi: bool = False
    sinks: bool = False
    q_start: int | None = None
    kv_start: int | None = None
    scales: Literal["", "numbers", "tensors", "heads"] = ""
    lse: bool = False
    num_splits: int | None = None
    batch_invariant: bool = False
    poisoned: bool = True  # whether unseen slots hold NaN, which not every peer can take
    seed: int = 0

    op = "attention"

    @property
    def name(self) -> str:
        lengths = " ".join(f"{queries}x{keys}" for queries, keys in self.lengths[:6]) + " ..." * (len(self.lengths) > 6)
        changed = [(f.name, getattr(self, f.name)) for f in fields(self)[7:] if getattr(self, f.name) != f.default]
        shape = f"heads={self.heads}/{self.kv_heads},size={self.size}/{self.value_size or self.size}"
        return ",".join([self.layout, type_name(self.dtype), lengths, shape, *(f"{k}={v}" for k, v in changed)])

    @property
    def operations(self) -> int:
        pairs = sum(q * k - (q * (q - 1) // 2 if self.causal else 0) for q, k in self.lengths)
        return 2 * pairs * self.heads * (self.size + (self.value_size or self.size))

    @property
    def bytes_moved(self) -> int:
        sizes = self.size, self.value_size or self.size
        k_row, v_row = (
            named(name).nbytes(size) if name else size * self.dtype.itemsize
            for size, name in zip(sizes, self.formats, strict=True)
        )
        queries, keys = map(sum, zip(*self.lengths, strict=True))
        cached = keys * self.kv_heads * (k_row if self.latent else k_row + v_row)
        return queries * self.heads * sum(sizes) * self.dtype.itemsize + cached

    def build(self, device: torch.device) -> Trial:
        random = Random(device, self.seed)
        q_lens, k_lens = (list(lengths) for lengths in zip(*self.lengths, strict=True))
        q = random.normal(sum(q_lens), self.heads, self.size, dtype=self.dtype)
        k, v, slots, table = self._cache(random)
        stored_k, stored_v = (quantize(t, name) if name else t for t, name in zip((k, v), self.formats, strict=True))
        if self.latent:
            stored_v = stored_k[..., : v.shape[-1]]
        options = self._options(random, q_lens[0], k.shape[1])
        cu_q, seq_lens = random.indices([0, *accumulate(q_lens)]), random.indices(k_lens)
        kwargs = options | {
            "return_lse": self.lse,
            "num_splits": self.num_splits,
            "batch_invariant": self.batch_invariant,
        }

        def error(result: Any) -> float:
            keys, values = (t.dequantize() if isinstance(t, QTensor) else t for t in (stored_k, stored_v))
            return self._error(result, q.split(q_lens), keys, values, slots, options)

        limit = LIMITS[self.dtype] * (2 if any(self.formats) and self.dtype == torch.float16 else 1)
        if self.layout == "dense":
            args: tuple[Any, ...] = (q.unflatten(0, (len(q_lens), q_lens[0])), stored_k, stored_v)
            if self.heads_first:
                args = tuple(each_plane(t, lambda p: p.transpose(1, 2).contiguous().transpose(1, 2)) for t in args)
            return Trial(
                attention, args, kwargs | ({"seq_lens": seq_lens} if len(set(k_lens)) > 1 else {}), error, limit
            )
        kwargs["max_q_len"] = max(q_lens)
        if self.layout == "varlen":
            cu_k = random.indices([0, *accumulate(k_lens)])
            return Trial(varlen_attention, (q, stored_k[0], stored_v[0], cu_q, cu_k), kwargs, error, limit)
        return Trial(paged_attention, (q, stored_k, stored_v, table, seq_lens, cu_q), kwargs, error, limit)

    def _cache(self, random: Random) -> tuple[Tensor, Tensor, list[Tensor], Tensor | None]:
        """K and V as [outer, token, head, channel], each sequence's slots in them, and the page table."""
        k_lens, size, table = [keys for _, keys in self.lengths], self.page_size, None
        if self.layout == "paged":
            counts = [ceil_div(keys, size) for keys in k_lens]
            shape = (sum(counts) + self.spare_pages, size)
            owned = torch.randperm(shape[0], generator=random.host)[: sum(counts)].split(counts)
            table = random.indices(torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True, padding_value=-1))
            slots = [
                (pages[:, None] * size + torch.arange(size)).flatten()[:n]
                for pages, n in zip(owned, k_lens, strict=True)
            ]
        elif self.layout == "varlen":
            shape, slots = (1, sum(k_lens)), list(torch.arange(sum(k_lens)).split(k_lens))
        else:
            shape, slots = (len(k_lens), max(k_lens)), [b * max(k_lens) + torch.arange(n) for b, n in enumerate(k_lens)]
        k = random.normal(*shape, self.kv_heads, self.size, dtype=FP8 if "k" in self.fp8 else self.dtype)
        value_size, value_type = self.value_size or self.size, FP8 if "v" in self.fp8 else self.dtype
        v = k[..., :value_size] if self.latent else random.normal(*shape, self.kv_heads, value_size, dtype=value_type)
        if self.poisoned and not k.is_meta:
            unseen = torch.ones(shape, dtype=torch.bool)
            for sequence_slots, lengths in zip(slots, self.lengths, strict=True):
                unseen.view(-1)[sequence_slots[self._seen(*lengths)]] = False
            for tensor in (k, v):
                tensor.view(torch.uint8)[unseen.to(k.device)] = 255  # NaN in every type
        return k, v, slots, table

    def _seen(self, queries: int, keys: int) -> slice:
        position, (left, right) = keys - queries if self.q_start is None else self.q_start, self.window
        first = max(self.kv_start or 0, position - left if left >= 0 else 0)
        return slice(first, max(0, position + queries + (0 if self.causal else right if right >= 0 else 2**30)))

    def _options(self, random: Random, queries: int, keys: int) -> dict[str, Any]:
        batch = len(self.lengths)
        options = {name: getattr(self, name) for name in ("causal", "window", "scale", "softcap")}
        if self.mask:
            bias = random.normal(batch, self.mask_heads, queries, keys, dtype=self.dtype)
            options["mask"] = bias > -0.7 if self.mask == "boolean" else bias.masked_fill(bias < -0.7, -torch.inf)
        if self.tree:
            options["tree_mask"] = random.normal(sum(count for count, _ in self.lengths), self.tree) > 0
        if self.alibi:
            options["alibi_slopes"] = random.normal(batch, self.heads).abs() / 16
        if self.sinks:
            options["sinks"] = random.normal(self.heads)
        for name in ("q_start", "kv_start"):
            if getattr(self, name) is not None:
                options[name] = random.indices([getattr(self, name)] * batch, torch.int64)
        for name, factor in (("k_scale", 0.5), ("v_scale", 1.5)) if self.scales else ():
            count = self.kv_heads if self.scales == "heads" else 1
            factors = torch.linspace(factor, 2 * factor, count, device=random.device)
            options[name] = factor if self.scales == "numbers" else factors
        return options

    def _error(
        self,
        result: Any,
        queries: tuple[Tensor, ...],
        k: Tensor,
        v: Tensor,
        slots: list[Tensor],
        options: dict[str, Any],
    ) -> float:
        """The NMSE of the output. A wrong LSE counts in proportion to its own, tighter limit."""
        out, lse = result if self.lse else (result, None)
        place = out.device if out.is_cuda else torch.device("cpu")  # other devices may lack float64
        options = {name: value.to(place) if isinstance(value, Tensor) else value for name, value in options.items()}
        checked: list[int] = []
        outs, lses, done = [], [], 0
        for b, (q, sequence_slots) in enumerate(zip(queries, slots, strict=True)):
            keys, values = (t.flatten(0, 1)[sequence_slots.to(t.device)].to(place) for t in (k, v))
            position = len(sequence_slots) - len(q) if self.q_start is None else self.q_start
            whole = len(q) * len(sequence_slots) * self.heads <= _WHOLE_CHECK_SCORES
            for first, end in [(0, len(q))] if whole else [(i, i + 1) for i in (0, len(q) // 2, len(q) - 1)]:
                own_options: dict[str, Any] = options | {"q_start": position + first, "kv_start": self.kv_start or 0}
                if self.mask:
                    own_options["mask"] = options["mask"][b, :, first:end, : len(sequence_slots)]
                if self.tree:
                    rows = own_options.pop("tree_mask")[done + first : done + end]
                    own_options["mask"] = _tree_as_mask(rows, position, len(sequence_slots))
                if self.alibi:
                    own_options["alibi_slopes"] = options["alibi_slopes"][b]
                want_out, want_lse = reference.attend(q[first:end].to(place), keys, values, **own_options)
                checked += range(done + first, done + end)
                outs.append(want_out)
                lses.append(want_lse)
            done += len(q)
        error = nmse(out.flatten(0, -3)[checked], torch.cat(outs)) if bool(out.isfinite().all()) else torch.inf
        if lse is None:
            return error
        # An LSE is a logarithm and may be near 0, so its error is weighed against a size of at least 1.
        want = torch.cat(lses)
        shift = want.sign().nan_to_num(0)
        lse_error = nmse(lse.flatten(0, -2)[checked].to(place) + shift, want + shift)
        rounds_keys = self.formats[0].startswith("q")  # decoded blocks have more digits than q's type
        return max(error, lse_error * (1 if rounds_keys else LIMITS[self.dtype] / LSE_LIMIT))


def _tree_as_mask(tree: Tensor, position: int, keys: int) -> Tensor:
    mask = tree.new_ones(len(tree), keys)
    for column in range(max(-position, 0), min(tree.shape[1], keys - position)):
        mask[:, position + column] = tree[:, column]
    return mask


def conformance() -> Iterator[AttentionCase]:
    mixed = AttentionCase("paged", ((1, 300), (70, 70), (0, 9), (3, 130), (40, 270), (1, 0)), lse=True)
    dense = AttentionCase("dense", ((75, 150), (75, 150)), lse=True)
    varlen = replace(mixed, layout="varlen")
    for base in (mixed, dense, varlen):
        yield from (replace(base, dtype=dtype) for dtype in LIMITS)
        yield replace(base, causal=False)
        yield replace(base, window=(37, 0))
        yield replace(base, window=(20, 11), causal=False, kv_start=5)
        yield replace(base, q_start=50)
        yield replace(base, num_splits=3)
        yield replace(base, batch_invariant=True)
    for ratio in (1, 3, 7, 20, 71):
        yield replace(mixed, lengths=((1, 33), (5, 33)), heads=2 * ratio)
    for size, value_size in ((8, 8), (72, 72), (96, 96), (128, 128), (192, 128), (256, 256), (320, 256), (512, 512)):
        yield replace(mixed, lengths=((1, 140), (45, 140)), size=size, value_size=value_size, dtype=torch.bfloat16)
    yield replace(mixed, lengths=((1, 140), (9, 75)), heads=16, kv_heads=1, size=576, value_size=512, latent=True)
    yield from (replace(mixed, page_size=size) for size in (1, 3, 48, 256))
    yield replace(mixed, softcap=5.0, sinks=True)
    yield replace(mixed, alibi=True, scale=-0.2)
    yield replace(mixed, fp8="kv", scales="tensors")
    yield replace(mixed, fp8="v", scales="numbers", dtype=torch.bfloat16)
    yield replace(mixed, fp8="kv", scales="heads", num_splits=2)
    yield replace(mixed, tree=70)
    yield replace(mixed, tree=5, formats=("q8_0", "q8_0"), scales="heads")
    yield replace(varlen, tree=40, causal=False, window=(50, 9), num_splits=3)
    short = replace(mixed, lengths=((1, 140), (45, 77)))
    for formats in (("q8_0", "q8_0"), ("q4_0", "q4_1"), ("q5_0", ""), ("f8_e4m3", "q5_1")):
        yield replace(short, formats=formats, size=128, scales="numbers")
    yield replace(short, layout="varlen", formats=("q5_1", "q4_0"), size=96, dtype=torch.bfloat16, window=(30, 0))
    yield replace(dense, formats=("q4_1", "q8_0"), heads_first=True, dtype=torch.float32)
    yield replace(short, formats=("q8_0", "q8_0"), heads=4, kv_heads=1, size=576, value_size=512, latent=True)
    yield replace(dense, lengths=((1, 700), (1, 3), (1, 260)), heads_first=True, lse=False)
    yield replace(dense, lengths=((300, 300),), heads_first=True, lse=False, size=128)
    yield replace(dense, lengths=((90, 40),))
    yield replace(dense, mask="boolean", causal=False)
    yield replace(dense, mask="additive", softcap=3.0, alibi=True, sinks=True)
