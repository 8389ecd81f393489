"""How much longer a prompt takes than one that is a token shorter, at each bucket's edge from 128 to 8192 tokens.

python benchmarks/prompt_sizes.py random:llama-3-8b
"""

import random
import sys
import time

import tilewave as tw
from tilewave.engine import buckets

PASSES = 3

model, source = tw.load(sys.argv[1], context=8448, prefix_cache=False, draft=None), random.Random(0)


def seconds(length: int) -> float:
    model.generate(source.choices(range(30000), k=length), max_new_tokens=1)
    time.sleep(model.statistics.prompt_seconds / 2)  # at its power limit, the card's clock swings by 7%
    return model.statistics.prompt_seconds


ratios = {}
for edge in (edge for edge in buckets.up_to(8191)[:-1] if edge >= 128):
    shorter, longer = map(min, zip(*((seconds(edge), seconds(edge + 1)) for _ in range(PASSES)), strict=True))
    ratios[edge + 1] = longer / shorter
print(", ".join(f"{length}: {ratio:.2f}" for length, ratio in ratios.items()))
print(f"The worst is {max(ratios.values()):.2f}")
