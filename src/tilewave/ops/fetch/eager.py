"""The `torch` back end of `fetch`. It reads values on the host, so on an accelerator it waits."""

from tilewave.ops.fetch.problem import Fetch
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Fetch, tensors: Tensors) -> None:
    moves = list(zip(tensors["rows"].tolist(), tensors["target_rows"].tolist(), strict=True))
    for source_start, target_start, size in (tensors["planes"] * problem.alignment).tolist():
        for row, target_row in moves:
            if row >= 0:
                part = tensors["source"][source_start + row * size :][:size]
                tensors["target"][target_start + target_row * size :][:size] = part
