"""The `torch` back end of `assign`. It reads values on the host, so on an accelerator it waits."""

from collections import Counter

import torch

from tilewave.ops.assign.problem import REFRESH, SHARE_UNIT, Assign
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Assign, tensors: Tensors) -> None:
    (slots, last_used), experts = tensors["table"].tolist(), tensors["experts"]
    wanted, now = Counter(experts.flatten().tolist()), max(last_used) + 1
    misses = sorted((expert for expert in wanted if slots[expert] < 0), key=lambda expert: (-wanted[expert], expert))
    idle = sorted(
        (expert for expert, slot in enumerate(slots) if slot >= 0 and expert not in wanted), key=last_used.__getitem__
    )
    most = len(tensors["fetched"])
    soonest = (len(misses) + 1) * problem.share // SHARE_UNIT
    fetched = misses[: min(max(soonest, now % REFRESH == 0), most, len(idle))]
    for expert, evicted in zip(fetched, idle, strict=False):
        slots[expert], slots[evicted] = slots[evicted], -1
    padding = [-1] * (most - len(fetched))
    values = {
        "table": [slots, [now if expert in wanted else step for expert, step in enumerate(last_used)]],
        "fetched": fetched + padding,
        "fetched_slots": [slots[expert] for expert in fetched] + padding,
    }
    for name, value in values.items():
        tensors[name].copy_(torch.tensor(value, dtype=torch.int32, device="cpu"))
    tensors["slots"] = tensors["table"][0][experts]
    tensors["on_host"] = torch.where(tensors["slots"] < 0, experts, -1)
    tensors["counts"][0] += experts.numel() - sum(wanted[expert] for expert in misses)
    tensors["counts"][1] += experts.numel()
