"""The `torch` back end of `route`."""

from collections.abc import Callable

import torch
from torch.nn.functional import rms_norm, softplus

from tilewave.ops.route.problem import Route
from tilewave.runtime.tensor_spec import Tensors

_SCORINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


def run(problem: Route, tensors: Tensors) -> None:
    routing, x = problem.routing, tensors["x"]
    if problem.norming:
        x = tensors["out"].copy_(rms_norm(x.float(), x.shape[1:], tensors["norm"].float(), problem.norming.epsilon))
    logits, shared = (x.float() @ tensors["weight"].float().T).tensor_split([routing.experts], 1)
    logits = logits + tensors.get("bias", 0)
    scores = _SCORINGS[routing.scoring](logits)
    ranks = scores + tensors.get("preference", 0)
    if routing.groups > 1:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        worth = grouped.topk(routing.group_top).values.sum(2)
        losers = worth.topk(routing.groups - routing.chosen_groups, largest=False).indices
        grouped.scatter_(1, losers[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf)
    experts = ranks.topk(routing.chosen).indices
    routing_weights = scores.gather(1, experts)
    if routing.renormalise:
        routing_weights /= routing_weights.sum(1, keepdim=True) + 1e-20
    if problem.gains:
        routing_weights *= tensors["gains"][experts]
    tensors["experts"].copy_(experts)
    torch.cat([routing_weights * routing.scale, shared.sigmoid()], 1, out=tensors["routing_weights"])
