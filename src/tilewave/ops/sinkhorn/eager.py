"""The `torch` back end of `sinkhorn`."""

from tilewave.ops.sinkhorn.problem import Balancing
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Balancing, tensors: Tensors) -> None:
    matrices = tensors["logits"].softmax(2) + problem.epsilon
    for turn in range(2 * problem.rounds - 1):
        matrices /= matrices.sum(1 + turn % 2, keepdim=True) + problem.epsilon
    tensors["out"].copy_(matrices)
