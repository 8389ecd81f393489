"""Gets a model's kernels compiled while its weights load."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from tilewave.engine import buckets
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.runner import Limits
from tilewave.layers.cache import CacheFormat
from tilewave.layers.decoder import Decoder
from tilewave.ops.sample import sample
from tilewave.ops.sample.problem import Row
from tilewave.runtime.dispatch import dry_run, kernel_target, portable

Step = tuple[int, int, int]  # tokens, sequences, and the longest one's keys


def first_steps(limits: Limits) -> list[Step]:
    """Those of one sequence: a new prompt of any length, and its reply's start."""
    return [(count, 1, count) for count in buckets.token_buckets(min(limits.step_tokens, limits.context))]


def later_steps(limits: Limits) -> list[Step]:
    """Enough others that no length of one sequence, or count of decoding ones, needs a further kernel."""
    lengths = [min(keys, limits.context) for keys in (1024, 4096, limits.context)]
    return [
        (min(tokens, limits.step_tokens), min(sequences, limits.sequences, limits.step_tokens), keys)
        for tokens, sequences in ((1, 1), (2, 1), (64, 1), (2, 2), (64, 64))
        for keys in lengths
    ]


def begin_compiling(
    skeleton: Decoder, format: CacheFormat, limits: Limits, device: torch.device, steps: Iterable[Step]
) -> list[Future[Any]]:
    """Rehearse the steps on a decoder whose weights are on the meta device, and compile what they would launch."""
    target = kernel_target("triton", device, None, forced=False)
    if isinstance(target, str) or skeleton.backend == "torch":
        return []
    from tilewave.runtime.compat import compiler

    if compiler.INTERPRETING:
        return []
    runner = NativeRunner(skeleton, format, replace(limits, cache_tokens=limits.cache_tokens or limits.context))
    runner.pads = True
    with dry_run(target) as reports:
        for shape in {runner.shape(*step) for step in steps}:
            runner.forward(shape)
        logits, settings = (
            torch.empty(1, n, dtype=torch.float32, device="meta") for n in (runner.vocabulary, len(Row()))
        )
        sample(logits, settings, runner.sampled[:1], backend=portable(skeleton.backend))
    launches = [launch for report in reports for launch in report.launches]
    # Attention's kernels take longest, so they go first.
    launches.sort(key=lambda launch: not launch.name.endswith(("prefill", "decode")))
    return list(dict.fromkeys(compiler.begin_builds(launches, target, device.index, fork=True)))
