"""The `torch` back end of `prepare`. It reads nothing on the host, so a CUDA graph can hold it."""

import torch
from torch import Tensor

from tilewave.ops.prepare.problem import Preparation
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Preparation, tensors: Tensors) -> None:
    cu_seqlens, next_tokens, rows = tensors["cu_seqlens"], tensors["next_tokens"], tensors["rows"].clamp(min=0)
    in_table = tensors["starts"] < 0
    starts = torch.where(in_table, tensors["computed"][rows], tensors["starts"])
    table = _block_table(tensors)

    index = torch.arange(len(tensors["tokens"]), dtype=torch.int32, device=rows.device)
    is_real = index < cu_seqlens[-1]
    sequence = torch.bucketize(index, cu_seqlens[1:], right=True).clamp(max=len(rows) - 1)
    offset = index - cu_seqlens[sequence]
    sampled = next_tokens[rows[sequence], offset.clamp(0, next_tokens.shape[1] - 1)]
    positions = (starts[sequence] + offset) * is_real
    pages = table[sequence, (positions // problem.page_size).clamp(max=table.shape[1] - 1)]

    tensors["tokens"] = torch.where(in_table[sequence], sampled, tensors["known_tokens"]) * is_real
    tensors["positions"] = positions
    tensors["rope_positions"] = positions + tensors["shifts"][sequence] * is_real
    tensors["slots"] = torch.where(is_real, pages * problem.page_size + positions % problem.page_size, -1)
    tensors["seq_lens"] = starts + cu_seqlens.diff()
    tensors["block_table"] = table


def _block_table(tensors: Tensors) -> Tensor:
    pages, cu_pages = tensors["pages"], tensors["cu_pages"]
    offset = torch.arange(tensors["block_table"].shape[1], device=pages.device) - tensors["first_pages"][:, None]
    is_listed = (offset >= 0) & (offset < cu_pages.diff()[:, None])
    return pages[(cu_pages[:-1, None] + offset) * is_listed] * is_listed
