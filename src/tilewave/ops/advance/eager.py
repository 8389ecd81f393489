"""The `torch` back end of `advance`. It reads values on the host, so on an accelerator it waits."""

from itertools import pairwise

import torch

from tilewave.ops.advance.problem import Advance
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Advance, tensors: Tensors) -> None:
    values = {name: tensors[name].tolist() for name in problem.tensors}
    computed, next_tokens, counts = values["computed"], values["next_tokens"], values["counts"]
    for sequence, (first, end) in enumerate(pairwise(values["cu_sampled"])):
        row, start, sampled = values["rows"][sequence], values["starts"][sequence], values["sampled"][first:end]
        count = min(len(sampled), 1)
        while count < len(sampled) and sampled[count - 1] == next_tokens[row][count]:
            count += 1
        counts[sequence] = count
        if count:
            length = values["cu_seqlens"][sequence + 1] - values["cu_seqlens"][sequence]
            computed[row] = (computed[row] if start < 0 else start) + length - (len(sampled) - count)
            next_tokens[row][0] = sampled[count - 1]
    for name in ("computed", "next_tokens", "counts"):
        tensors[name].copy_(torch.tensor(values[name], dtype=torch.int32, device="cpu"))
