"""The `torch` back end of `read_streams`."""

import torch
from torch.nn.functional import rms_norm, silu

from tilewave.formats.qtensor import values_of
from tilewave.ops.streams.problem import Read
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Read, tensors: Tensors) -> None:
    streams = tensors["streams"].float()
    if problem.output:
        streams = streams + 2 * tensors["shares"].float().sigmoid()[:, :, None] * tensors["output"][:, None]
        tensors["written"].copy_(streams)
    normed = rms_norm(streams, streams.shape[2:], None, problem.epsilon) * tensors["norm"]
    down = torch.cat([values_of(tensors[weight.name], torch.float32) for weight in problem.down])
    low, shares = (normed.flatten(1) @ down.flatten(1).T).tensor_split([problem.up.shape[1]], 1)
    gates = silu(low) @ values_of(tensors["up"], torch.float32).T
    tensors["out"].copy_((normed * gates.view(normed.shape).sigmoid()).sum(1))
    tensors["next_shares"].copy_(shares)
