"""The `torch` back end of `expert_linear`: one matmul for each expert in use. It reads `experts` on the host."""

from collections import defaultdict

import torch

from tilewave.formats.qtensor import values_of
from tilewave.ops.experts.problem import ExpertMatmul
from tilewave.ops.linear.eager import gated, matmul
from tilewave.runtime.tensor_spec import Tensors


def run(problem: ExpertMatmul, tensors: Tensors) -> None:
    x = tensors["x"]
    chosen, columns = problem.experts.shape[1], sum(weight.shape[1] for weight in problem.weights)
    pairs_of = defaultdict(list)
    for pair, expert in enumerate(tensors["experts"].flatten().tolist()):
        if 0 <= expert < problem.count:
            pairs_of[expert].append(pair)
    inputs, pairs_per_input = x.flatten(0, -2), chosen if x.ndim == 2 else 1
    products = x.new_zeros(problem.products.shape)
    for expert, expert_pairs in pairs_of.items():
        pairs = torch.tensor(expert_pairs, device=x.device)
        sums = x.new_empty(len(expert_pairs), columns)
        first, *others = (values_of(tensors[weight.name][expert], x.dtype) for weight in problem.weights)
        values = torch.cat([first, *others]) if others else first
        matmul(inputs[pairs // pairs_per_input], values, sums, 0, columns)
        if problem.bias:
            sums += tensors["bias"][expert]
        products.flatten(0, 1)[pairs] = gated(sums, problem.gate) if problem.gate else sums
    if not problem.routing_weights:
        tensors["out"] = products
        return
    terms = torch.cat([products, tensors["shared"][:, None]], 1) if problem.shared else products
    tensors["out"].copy_((terms * tensors["routing_weights"][:, :, None]).sum(1) + tensors.get("residual", 0))
