"""The `torch` back end of `top_keys`. It reads `sequences` on the host."""

import torch
from torch.nn.functional import pad

from tilewave.ops.top_keys.problem import Selection
from tilewave.runtime.tensor_spec import Tensors

_SCORES = 2**24  # at a time


def run(problem: Selection, tensors: Tensors) -> None:
    (pages, page_blocks, _), size, most = problem.index.shape, problem.block_size, problem.most_blocks
    sequences = tensors["sequences"].clamp(0, problem.block_table.shape[0] - 1)
    blocks, step = torch.arange(most, device=sequences.device), max(_SCORES // max(most * problem.q.shape[1], 1), 1)
    offsets = torch.arange(size, device=sequences.device)
    for sequence in sequences.unique().tolist():
        table = tensors["block_table"][sequence].clamp(0, pages - 1)
        keys = tensors["index"][table].flatten(0, 1).float()
        for rows in (sequences == sequence).nonzero()[:, 0].split(step):
            lengths = tensors["positions"][rows, None].clamp(-1, most * size - 1) + 1
            complete = lengths // size
            by_head = (tensors["q"][rows].float() @ keys.T).relu()
            if problem.weights:
                by_head *= tensors["weights"][rows, :, None]
            scores = by_head.sum(1).where(blocks < complete, -torch.inf)
            best = scores.sort(descending=True, stable=True).indices[:, : problem.count].sort().values
            chosen = pad(best.where(best < complete, most), (0, problem.count + 1 - best.shape[1]), value=most)
            chosen.scatter_(1, complete.clamp(max=problem.count).long(), complete.long())
            tokens = (chosen[..., None] * size + offsets).flatten(1)[:, :-1]
            page_size = page_blocks * size
            slots = table[(tokens // page_size).clamp(max=len(table) - 1)] * page_size + tokens % page_size
            tensors["out"][rows] = slots.where(tokens < lengths, -1).int()
