"""Generation with drafts beside generation without, on a `random:` model. Every acceptance here is imposed.

python benchmarks/speculation.py random:qwen3.5-35b-a3b
"""

import sys
from dataclasses import replace

from tilewave import checkpoints
from tilewave.engine.native_runner import NativeRunner
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import LoadOptions
from tilewave.tools.imposed import USUAL_DRAFT, ImposingEngine, chance_for

PROMPT, REPLY = 16, 128


def speed(runner, sequences, mean=None, fixed=None, looks_up=False):
    """Tokens a second: the best of the passes after the first, which captures CUDA graphs."""
    planner = runner.planner(fixed, looks_up=looks_up) if mean else None
    engine = ImposingEngine(runner, planner, chance_for(mean or 1, USUAL_DRAFT))
    _, *times = (engine.time_replies(sequences, PROMPT, REPLY) for _ in range(4 if sequences == 1 else 3))
    return 1e9 * sequences * REPLY / min(times)


def main(source, *batches):
    batches = list(map(int, batches or (1, 2, 4, 8, 16, 32, 64, 128)))
    options = LoadOptions(context=256, sequences=max(batches), cache_tokens=256 * max(batches), cache_ram=0)
    drafting = Blueprint.of(checkpoints.find(source), options).with_drafts().runner()
    plain = NativeRunner(replace(drafting.decoder, draft=None), drafting.format, drafting.limits)
    without = {sequences: speed(plain, sequences) for sequences in batches}

    def show(name, runner, sequences, **settings):
        rate = speed(runner, sequences, **settings)
        print(f"{name}: {rate:.0f} tokens/s, {rate / without[sequences]:.2f} of {without[sequences]:.0f}", flush=True)

    show("lookup alone, on text that never repeats", plain, batches[0], mean=1, looks_up=True)
    show("all drafts rejected", drafting, batches[0], mean=1)
    show(f"imposed mean 3, with {USUAL_DRAFT} drafts", drafting, batches[0], mean=3, fixed=USUAL_DRAFT)
    for sequences in batches:
        show(f"imposed mean 2.5, batch of {sequences}", drafting, sequences, mean=2.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
