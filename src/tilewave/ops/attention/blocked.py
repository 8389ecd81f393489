"""Attention in plain PyTorch, a block at a time: any device, any option, bounded memory, and no float64."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewave.formats.qtensor import Stored, values_of
from tilewave.ops.attention.problem import Attention
from tilewave.runtime.tensor_spec import Tensors

QUERY_BLOCK, KEY_BLOCK = 128, 512
BLOCK_ELEMENTS = 2**24  # the most scores, or gathered keys and values, that exist at once


@dataclass(frozen=True)
class Tiles:
    """N runs of consecutive queries, each from one sequence."""

    q: Tensor  # [N, R, Hq, D]
    position: Tensor  # [N]: of each run's first query
    first_key: Tensor  # [N]: slots outside [first_key, end_key) may hold anything
    end_key: Tensor
    slopes: Tensor | None  # [N, Hq]
    mask: Tensor | None  # [N, Hq, R, Sk]
    tree: Tensor | None  # [N, R, n]
    first_new: Tensor  # [N]: the key of the tree's first column
    keys: range  # every key that a query may see
    fetch: Callable[[int, int], tuple[Stored, Stored]]  # K and V of keys [a, b), as [N, b - a, Hkv, D or Dv]


@dataclass(frozen=True)
class Call:
    """A problem with its tensors. q, k, v, out and lse are views with the problem's axes."""

    problem: Attention
    tensors: Tensors
    q: Tensor
    k: Stored
    v: Stored
    out: Tensor
    lse: Tensor | None

    def per_sequence(self, name: str, sequences: slice | Tensor) -> Tensor | None:
        if name not in self.tensors:
            return None
        return self.tensors[name].expand(getattr(self.problem, name).shape)[sequences]

    @property
    def tree(self) -> Tensor | None:
        """[outer, token, new token]."""
        spec = self.problem.tree_mask
        return self.tensors[spec.name].view(spec.shape) if spec else None

    def attend(self, tiles: Tiles) -> tuple[Tensor, Tensor]:
        """Float32 out [N, R, Hq, Dv] and lse [N, R, Hq]."""
        with _full_precision(self.q.device):
            scale, v_scale = self._factor("k_scale", self.problem.scale), self._factor("v_scale", self.problem.v_scale)
            out, lse = _attend(self.problem, tiles, scale, self.tensors.get("sinks"))
        return (out.unflatten(2, (self.problem.kv_heads, -1)) * v_scale).flatten(2, 3), lse

    def tiles_at_once(self, rows: int) -> int:
        problem = self.problem
        if problem.batch_invariant:  # a matmul may round differently in a larger batch
            return 1
        per_key = problem.kv_heads * (problem.group * rows + problem.head_size + problem.value_size)
        return max(1, BLOCK_ELEMENTS // (per_key * KEY_BLOCK))

    def _factor(self, name: str, number: float) -> float | Tensor:
        """A number, or [Hkv or 1, 1, 1]."""
        return number * self.tensors[name].float().reshape(-1, 1, 1) if name in self.tensors else number


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Keep float32 matmuls in float32, whatever the caller chose for its own."""
    matmul = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    is_reduced = before not in ("none", "ieee")
    try:
        if is_reduced:
            matmul.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if is_reduced:
            matmul.fp32_precision = "none"  # with which it follows the general setting again, as it may have before
            if matmul.fp32_precision != before:
                matmul.fp32_precision = before


def _on_other_branches(tree: Tensor, column: Tensor) -> Tensor:
    """[N, R, keys]: which keys the tree hides, given each one's column [N, keys], which may lie outside it."""
    bordered = pad(tree, (1, 1), value=True)
    return ~bordered.take_along_dim((column[:, None] + 1).clamp(0, tree.shape[2] + 1), 2)


def _attend(problem: Attention, tiles: Tiles, scale: float | Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    count, rows, heads, _ = tiles.q.shape
    device, kv_heads = tiles.q.device, problem.kv_heads
    q = tiles.q.float().transpose(1, 2).reshape(count, kv_heads, problem.group * rows, -1) * scale
    position = (tiles.position[:, None] + torch.arange(rows, device=device))[:, None, :, None]
    row_max = q.new_full((count, heads, rows, 1), -torch.inf)
    row_sum = torch.zeros_like(row_max)
    if sinks is not None:
        row_max, row_sum = torch.maximum(row_max, sinks.float()[:, None, None]), row_sum + 1
    summed = q.new_zeros(count, heads, rows, problem.value_size)

    for first in range(tiles.keys.start // KEY_BLOCK * KEY_BLOCK, tiles.keys.stop, KEY_BLOCK):
        end = min(first + KEY_BLOCK, tiles.keys.stop)
        k, v = (values_of(t, torch.float32) for t in tiles.fetch(first, end))
        key = torch.arange(first, first + k.shape[1], device=device)
        stored = (key >= tiles.first_key[:, None]) & (key < tiles.end_key[:, None])
        age = position - key
        hidden = ~stored[:, None, None] | (age > problem.left) | (-age > problem.right)
        if tiles.tree is not None:
            hidden = hidden | _on_other_branches(tiles.tree, key - tiles.first_new[:, None])[:, None]

        scores = (q @ k.permute(0, 2, 3, 1)).view(count, heads, rows, -1)
        if problem.softcap:
            scores = torch.tanh(scores / problem.softcap) * problem.softcap
        if tiles.slopes is not None:
            scores -= tiles.slopes.float()[:, :, None, None] * age.abs()
        if tiles.mask is not None and tiles.mask.dtype == torch.bool:
            hidden = hidden | ~tiles.mask[..., first:end]
        elif tiles.mask is not None:
            scores += tiles.mask[..., first:end]
        scores.masked_fill_(hidden, -torch.inf)

        new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
        offset = new_max.masked_fill(new_max == -torch.inf, 0.0)
        weights, rescale = scores.sub_(offset).exp_(), (row_max - offset).exp()
        v = torch.where(stored[:, :, None, None], v, 0.0).transpose(1, 2)
        summed = summed * rescale + (weights.view(count, kv_heads, -1, len(key)) @ v).view_as(summed)
        row_max, row_sum = new_max, row_sum * rescale + weights.sum(-1, keepdim=True)

    out = summed / row_sum.masked_fill(row_sum == 0, 1.0)
    return out.transpose(1, 2), (row_max + row_sum.log())[..., 0].transpose(1, 2)
