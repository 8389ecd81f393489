"""Measures where a long chat waits, with default settings. The only argument is the model."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Event

import tilewave as tw

TURNS = [3000, *[40, 300, 900, 2500, 6000] * 4, 2500, 2500, 2000]  # new tokens
LONG_PROMPT = 30_000
source = random.Random(0)


def draw(count: int) -> list[int]:
    return [source.randrange(3, 30_000) for _ in range(count)]


def grow_a_chat(model: tw.Model) -> list[int]:
    chat: list[int] = []
    warm_up = 0.0
    for count in TURNS:
        chat += draw(count)
        model.generate(chat, max_new_tokens=24)
        warm_up += model.statistics.warm_up_seconds
    print(f"{len(TURNS)} turns, to {len(chat)} tokens: {warm_up:.2f} s for CUDA graphs and a larger KV cache")
    return chat


def edit_the_middle(model: tw.Model, chat: list[int]) -> None:
    model.generate(chat[: len(chat) // 2] + draw(50), max_new_tokens=1)
    print(f"An edit in the middle: {model.statistics.prompt_tokens} tokens computed")


def reply_beside_a_prompt(model: tw.Model) -> None:
    has_begun = Event()

    def time_each_token() -> list[float]:
        times = []
        for _ in model.stream(draw(20), max_new_tokens=400):
            times.append(time.perf_counter())
            has_begun.set()
        return times

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(time_each_token)
        has_begun.wait()
        model.generate(draw(LONG_PROMPT), max_new_tokens=1)
    gap = max(later - earlier for earlier, later in pairwise(reply.result()))
    print(f"A reply beside a prompt of {LONG_PROMPT} tokens: at most {1000 * gap:.0f} ms between tokens")


if __name__ == "__main__":
    with tw.load(sys.argv[1]) as loaded:
        edit_the_middle(loaded, grow_a_chat(loaded))
        reply_beside_a_prompt(loaded)
