"""Gets a model's kernels compiled while its weights load, and its CUDA graphs captured before the first request."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from threading import Thread
from typing import Any

import torch

from tilewave.engine import buckets
from tilewave.engine.buckets import StepSize
from tilewave.engine.limits import Limits
from tilewave.engine.native_runner import NativeRunner
from tilewave.errors import OutOfMemoryError
from tilewave.layers.cache import PAGE_SIZE, CacheFormat
from tilewave.layers.decoder import Decoder
from tilewave.ops.sample import sample
from tilewave.ops.sample.problem import Row
from tilewave.runtime import memory
from tilewave.runtime.backends import kernel_target
from tilewave.runtime.dispatch import dry_run
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.preference import preferring

_LEAST_STEP = 128  # tokens, to which a lack of memory may shorten a step


def of_one_sequence(limits: Limits) -> list[StepSize]:
    """A step of every shape that one sequence can take, however long it grows."""
    context = min(limits.context, limits.cache_tokens or limits.context)
    return [
        StepSize(tokens, 1, min(width * PAGE_SIZE, context), int(tokens == 1))
        for tokens in buckets.up_to(min(limits.step_tokens, context))
        for width in buckets.widths(int(tokens == 1), ceil_div(context, PAGE_SIZE))
        if tokens <= width * PAGE_SIZE
    ]


def of_batches(limits: Limits) -> list[StepSize]:
    """Steps that launch the kernels which only several sequences need."""
    sizes = [largest(limits)]
    for tokens, sequences, query_len in ((2, 2, 1), (64, 64, 1), (64, 2, 0)):
        if tokens <= limits.step_tokens and sequences <= limits.sequences:
            sizes += [
                StepSize(tokens, sequences, min(keys, limits.context), query_len) for keys in (1024, limits.context)
            ]
    return sizes


def with_drafts(limits: Limits) -> list[StepSize]:
    """Steps that launch the kernels which only drafts need."""
    lengths = [length for length in (2, 4, 8) if length // 2 <= limits.drafts and length <= limits.verified_tokens]
    return [StepSize(length, 1, min(keys, limits.context), length) for length in lengths for keys in (256, 1024)]


def largest(limits: Limits) -> StepSize:
    sequences = min(limits.sequences, limits.step_tokens)
    return StepSize(limits.step_tokens, sequences, limits.context, int(limits.step_tokens == 1))


def capture(runner: NativeRunner, may_shorten: bool) -> None:
    """The largest step goes first, and so takes its memory before the KV cache gets the rest.

    If it takes more than it leaves, and the user has not set its size, steps are shortened.
    """
    assert runner.graphs is not None
    while True:
        limits, before = runner.limits, memory.reserved(runner.device)
        captured = replace(limits, step_tokens=runner.most_captured_tokens)
        is_final = not may_shorten or limits.step_tokens <= _LEAST_STEP
        try:
            with memory.allocating("a step", 0, runner.device, "use a smaller model, or fewer step_tokens (-ub)"):
                runner.capture([runner.shape(largest(captured))])
            if is_final or memory.reserved(runner.device) - before <= runner.cache_bytes():
                break
        except OutOfMemoryError:
            if is_final:
                raise
        runner.graphs.clear()
        torch.cuda.empty_cache()
        tokens = buckets.at_most(limits.step_tokens // 2)
        runner.limits = replace(limits, step_tokens=tokens, sequences=min(limits.sequences, tokens))
    runner.settle()
    with memory.allocating("a step", 0, runner.device, "use a smaller model, or fewer step_tokens (-ub)"):
        # A short first prompt has a narrower CUDA graph too, which waits for its first use.
        sizes = (size for size in of_one_sequence(captured) if size.query_len or size.keys > buckets.NARROW_KEYS)
        runner.capture({runner.shape(size) for size in [largest(captured), *sizes]})


def begin_importing_triton() -> None:
    """On a thread, while the GPU's driver starts and the checkpoint is checked. The first op reports any failure."""

    def prepare() -> None:
        with suppress(Exception):
            from tilewave.runtime.compat import compiler

            compiler.hash_triton()

    Thread(target=prepare, name="tilewave-triton").start()


def begin_compiling(
    skeleton: Decoder,
    format: CacheFormat,
    limits: Limits,
    device: torch.device,
    steps: Iterable[StepSize],
    layers: Sequence[int],
) -> list[Future[Any]]:
    """Rehearse the steps on a decoder whose weights are on the meta device, and compile what they would launch.

    `layers` has one of each kind, since the others launch the same kernels.
    """
    target = kernel_target("triton", device, None, forced=False)
    if isinstance(target, str) or skeleton.preference.backend == "torch":
        return []
    from tilewave.runtime.compat import compiler

    if compiler.INTERPRETING:
        return []
    limits = replace(limits, cache_tokens=limits.cache_tokens or limits.context, device_bytes=None)
    runner = NativeRunner(skeleton, format, limits)
    runner.pads = True
    with dry_run(target) as reports, preferring(skeleton.preference):
        for shape in {runner.shape(size) for size in steps}:
            runner.rehearse(shape, layers)
        logits, settings = (
            torch.empty(1, n, dtype=torch.float32, device="meta") for n in (runner.vocabulary, len(Row()))
        )
        sample(logits, settings, runner.sampled[:1])
    launches = [launch for report in reports for launch in report.launches]
    # Attention's kernels take longest, so they go first.
    launches.sort(key=lambda launch: not launch.name.endswith(("prefill", "decode")))
    return list(dict.fromkeys(compiler.begin_builds(launches, target, device.index, fork=True)))
