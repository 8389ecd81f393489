"""Times every prompt length and batch size on this GPU, and draws docs/steps.svg."""

import random
import time
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt

import tilewave as tw

DOCS = Path(__file__).parents[1] / "docs"
LONGEST_PROMPT, LARGEST_BATCH = 600, 128
DEPTH, GENERATED = 512, 8
source = random.Random(0)


def tokens(count: int) -> list[int]:
    return source.choices(range(32000), k=count)


def prompt_seconds(model: tw.Model) -> dict[int, float]:
    def once(length: int) -> float:
        model.generate(tokens(length), max_new_tokens=1)
        time.sleep(seconds := model.statistics.prompt_seconds)  # at its power limit, the card's clock swings by 7%
        return seconds

    return fastest(once, LONGEST_PROMPT, passes=6)


def step_seconds(model: tw.Model) -> dict[int, float]:
    prompts = [tokens(DEPTH) for _ in range(LARGEST_BATCH)]
    model.generate(prompts, max_new_tokens=1)  # from here on they come from the prefix cache

    def once(count: int) -> float:
        model.generate(prompts[:count], max_new_tokens=1 + GENERATED)
        return model.statistics.generation_seconds / GENERATED

    return fastest(once, LARGEST_BATCH, passes=3)


def fastest(once: Callable[[int], float], largest: int, passes: int) -> dict[int, float]:
    """The best of several passes over all sizes, each in a new order, so that a drift of the clocks meets all alike."""
    sizes = range(1, largest + 1)
    timed = [{size: once(size) for size in source.sample(sizes, largest)} for _ in range(passes)]
    return {size: min(times[size] for times in timed) for size in sizes}


def worst_inversion(seconds: dict[int, float]) -> str:
    pairs = ((small, large) for small in seconds for large in seconds if small < large)
    small, large = max(pairs, key=lambda pair: seconds[pair[0]] / seconds[pair[1]])
    return f"{small} takes {seconds[small] / seconds[large]:.3f} times as long as {large}"


def draw(prompts: dict[int, float], steps: dict[int, float]) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilewave", "font.size": 9})
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for axes, seconds, model, label in (
        (left, prompts, "Llama 2 7B", "prompt tokens"),
        (right, steps, "Llama 3 8B", "generating sequences"),
    ):
        axes.plot(list(seconds), [1000 * own for own in seconds.values()], color="#2a7ab0")
        axes.set(title=f"{model}, Q4_K_M", xlabel=label, ylabel="ms a step", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "steps.svg", metadata={"Date": None})


if __name__ == "__main__":
    prompts = prompt_seconds(tw.load("random:llama-2-7b:Q4_K_M", context=1024, prefix_cache=False, draft=None))
    steps = step_seconds(
        tw.load("random:llama-3-8b:Q4_K_M", context=1024, cache_tokens=LARGEST_BATCH * 576, draft=None)
    )
    print(f"Prompts: {worst_inversion(prompts)}\nBatches: {worst_inversion(steps)}")
    draw(prompts, steps)
