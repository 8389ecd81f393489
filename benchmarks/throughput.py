"""Tokens a second through `generate`, for long prompts, large batches and a full load.

python benchmarks/throughput.py random:llama-3-8b:FP8    # and 8 or 16 after it, for activation_bits
"""

import random
import sys
import time

import tilewave as tw

bits = int(sys.argv[2]) if sys.argv[2:] else None
model = tw.load(sys.argv[1], activation_bits=bits, context=8448, cache_tokens=152_000, prefix_cache=False, draft=None)
source = random.Random(0)


def fastest(passes: int, requests: int, prompt_tokens: int, new_tokens: int) -> float:
    def seconds() -> float:
        prompts = [source.choices(range(30000), k=prompt_tokens) for _ in range(requests)]
        start = time.perf_counter()
        model.generate(prompts, max_new_tokens=new_tokens)
        return time.perf_counter() - start

    return min(seconds() for _ in range(passes))


for tokens in (512, 2048, 8192):
    print(f"pp{tokens}: {tokens / fastest(5, 1, tokens, 1):.0f}")
for requests, tokens in ((1, 16), (16, 512), (64, 512), (128, 512)):
    further = fastest(2, requests, tokens, 32 + 128) - fastest(2, requests, tokens, 32)
    print(f"b{requests}: {128 * requests / further:.0f}")
print(f"load: {128 * (1024 + 128) / fastest(2, 128, 1024, 128):.0f}")
