"""The `torch` back end of `fetch`. It reads values on the host, so on an accelerator it waits."""

from tilewave.ops.fetch.problem import Fetch
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Fetch, tensors: Tensors) -> None:
    moves = list(zip(tensors["rows"].tolist(), tensors["target_rows"].tolist(), strict=True))
    for source_start, source_stride, target_start, target_stride, size in (
        tensors["planes"] * problem.alignment
    ).tolist():
        for row, target_row in moves:
            if row >= 0:
                part = tensors["source"][source_start + row * source_stride :][:size]
                tensors["target"][target_start + target_row * target_stride :][:size] = part
