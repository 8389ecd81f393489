"""Times the CPU's part of eager attention calls: warm ones from bench-ops' cases, and ones at a new length."""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch

import tilewave as tw
from tilewave.tools import suites

GPU = torch.device("cuda", 0)
CASES = "pp512-mha", "chunk2k-on-8k", "b1-8k", "b64-4k", "b16-8k-gqa7", "b32-8k-mla16", "mixed", "mixed-3"


def microseconds(call: Callable[[], object], repeats: int) -> float:
    """The GPU is not waited for, and too few calls are queued to fill its queue."""
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats * 1e6


def warm(call: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        call()
        torch.cuda.synchronize()
        times.append(microseconds(call, 50))
    return statistics.median(times)


def at_new_lengths(lengths: Iterable[tuple[int, int]]) -> float:
    q, k = (torch.randn(1, 6000, heads, 128, dtype=torch.bfloat16, device=GPU) for heads in (32, 8))
    calls = [partial(tw.attention, q[:, :queries], k[:, :keys], k[:, :keys], causal=True) for queries, keys in lengths]
    torch.cuda.synchronize()
    return statistics.median(microseconds(call, 1) for call in calls)


if __name__ == "__main__":
    for name in CASES:
        trial = suites.built_in(GPU)[name].build(GPU)
        options = {option: trial.kwargs[option] for option in ("causal", "max_q_len") if option in trial.kwargs}
        print(f"{name}: {warm(partial(trial.function, *trial.args, **options)):.1f} µs")
    print(f"A growing cache: {at_new_lengths((1, keys) for keys in range(3000, 3500)):.1f} µs")
    print(f"New prompts: {at_new_lengths((n, n) for n in random.Random(0).sample(range(100, 2000), 500)):.1f} µs")
