"""How often a cache of half the experts has the ones that a trained model chooses, beside a fixed half.

python benchmarks/expert_cache.py ibm-granite/granite-3.1-1b-a400m-instruct

The model answers on any device. Its choices are then put through the cache's own op, so this needs no GPU.
"""

import sys
from collections import defaultdict

import torch

import tilewave as tw
from tilewave.layers.experts import Router
from tilewave.ops.assign import assign

QUESTIONS = [
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell me the history of the printing press.",
    "Wie funktioniert eine Wärmepumpe?",
    "A train covers 300 km in 2.5 hours. How long does it need for 480 km? Think step by step.",
]
BUS_SHARE = 5 / 16  # of the misses, which are fetched and so enter the cache

choices, route = defaultdict(list), Router.__call__


def noting(router, x):
    x, experts, weights = route(router, x)
    if len(x) == 1:
        choices[id(router), router.routing.experts].append(experts.cpu())
    return x, experts, weights


Router.__call__ = noting
model = tw.load(sys.argv[1], draft=None)
model._runner.graphs = None
for question in QUESTIONS:
    model.generate([{"role": "user", "content": question}], max_new_tokens=256)

counts, in_first_half, in_best_half = torch.zeros(2, dtype=torch.int64), 0, 0
for (_, count), steps in choices.items():
    table = torch.tensor([[*range(count // 2), *[-1] * (count - count // 2)], [0] * count], dtype=torch.int32)
    for experts in steps:
        assign(experts, table, counts, BUS_SHARE, experts.numel())
    uses = torch.cat(steps).flatten().bincount(minlength=count)
    in_first_half += int(uses[: count // 2].sum())
    in_best_half += int(uses.topk(count // 2).values.sum())
hits, total = counts.tolist()
print(f"{len(steps)} tokens: the cache {hits / total:.0%}, a fixed half {in_first_half / total:.0%}")
print(f"the best fixed half, chosen afterwards: {in_best_half / total:.0%}")
