"""Times a model's prompts and generation by llama-bench's method."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import torch

from tilewave import __version__, checkpoints
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.gguf import GgufCheckpoint
from tilewave.checkpoints.random import RandomCheckpoint
from tilewave.engine.buckets import StepSize
from tilewave.engine.core import Engine
from tilewave.engine.limits import Limits
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.request import Request
from tilewave.engine.warm_up import with_drafts
from tilewave.errors import OutOfMemoryError
from tilewave.formats.table import Format
from tilewave.layers.cache import CacheFormat, cache_format
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import MAX_STEP_TOKENS, LoadOptions
from tilewave.runtime.memory import allocating
from tilewave.runtime.tensor_spec import type_name
from tilewave.tools import machine
from tilewave.tools.doctor.system import processor
from tilewave.tools.imposed import USUAL_DRAFT, ImposingEngine, chance_for
from tilewave.tools.results.names import FORMAT_VERSION


@dataclass(frozen=True)
class Test:
    """The fields have llama-bench's names."""

    n_batch: int
    n_ubatch: int
    n_threads: int
    type_k: str
    type_v: str
    flash_attn: bool
    n_prompt: int
    n_gen: int
    n_depth: int

    @property
    def formats(self) -> list[Format]:
        return [cache_format("-ctk", self.type_k), cache_format("-ctv", self.type_v)]

    @property
    def limits(self) -> Limits:
        context = self.n_depth + self.n_prompt + self.n_gen
        return Limits(context, min(self.n_batch, self.n_ubatch), sequences=1, cache_tokens=context, cache_ram=0)

    @property
    def steps(self) -> list[StepSize]:
        """Those that are timed."""
        chunk, prompted = self.limits.step_tokens, self.n_depth + self.n_prompt
        starts = range(self.n_depth, prompted, chunk)
        ends = [*(min(start + chunk, prompted) for start in starts), *range(prompted + 1, prompted + self.n_gen + 1)]
        return [StepSize(end - start, 1, end, int(end - start == 1)) for start, end in pairwise([self.n_depth, *ends])]


class Bench:
    """One loaded model."""

    def __init__(self, name: str, options: LoadOptions, tests: Sequence[Test], imposed: float | None = None) -> None:
        """With `imposed`, generation drafts with the model's prediction block, and gives that many tokens a step."""
        first = tests[0]
        checkpoint = checkpoints.find(name, options.mmap)
        longest = max((test.limits for test in tests), key=lambda limits: limits.context)
        limits = replace(longest, step_tokens=max(test.limits.step_tokens for test in tests))
        sizes: dict[str, Any] = {"context": limits.context, "step_tokens": min(limits.step_tokens, MAX_STEP_TOKENS)}
        options = replace(options, k_format=first.type_k, v_format=first.type_v, sequences=1, **sizes)
        blueprint = Blueprint.of(checkpoint, options)
        self._draft_tokens = options.draft_tokens
        self._chance = None if imposed is None else chance_for(imposed, options.draft_tokens or USUAL_DRAFT)
        if imposed is not None:
            blueprint = replace(blueprint, options=replace(blueprint.options, draft="mtp")).with_drafts()
        self._drafts = blueprint.draft_tokens
        self._device = device = blueprint.device
        self._dtype = blueprint.skeleton.dtype
        self._config, weights = blueprint.skeleton.config, blueprint.weights
        self._cache_specs = blueprint.skeleton.cache_specs
        limits, self.placement = replace(limits, drafts=self._drafts), blueprint.fit.description
        steps = [step for test in tests for step in test.steps] + with_drafts(limits)
        self._decoder = blueprint.load(self._cache_format(first), limits, steps)
        label = "" if imposed is None else f", acceptance imposed at {imposed:g} tokens a step"
        host, is_gpu = machine.describe(device), device.type != "cpu"
        self._fields = {
            "build_commit": f"tilewave-{__version__}",
            "build_number": 0,
            "cpu_info": processor(),
            "gpu_info": host["device"] if is_gpu else "",
            "backends": ("ROCm" if torch.version.hip else "CUDA") if device.type == "cuda" else device.type.upper(),
            "model_filename": name,
            "model_type": _model_type(checkpoint, weights.parameters) + label,
            "model_size": weights.stored_bytes,
            "model_n_params": weights.parameters,
            **placement_fields(blueprint),
            "tensor_split": "/".join(f"{share:.2f}" for share in options.tensor_split or [0]),
            "use_mmap": options.mmap,
        }
        self._versions = {f"{name}_version": host[name] or "" for name in ("tilewave", "torch", "triton")}

    def run(self, test: Test, repetitions: int, warm_up: bool) -> dict[str, Any]:
        torch.set_num_threads(test.n_threads)
        tokens, started = test.n_prompt + test.n_gen, datetime.now(UTC)
        limits = test.limits
        if self._drafts:  # generation then follows a prompt of at least one token, and samples one more
            limits = replace(limits, context=limits.context + 2, cache_tokens=limits.context + 2, drafts=self._drafts)
        runner = NativeRunner(self._decoder, self._cache_format(test), limits)
        if warm_up:
            with allocating("a step", 0, self._device, "use a smaller depth or -ub"):
                runner.capture({runner.shape(step) for step in test.steps})
        if self._chance is not None and test.n_gen:
            engine = ImposingEngine(runner, runner.planner(self._draft_tokens, looks_up=False), self._chance)
            samples = [engine.time_replies(1, test.n_depth + 1, test.n_gen) for _ in range(repetitions + warm_up)]
            samples = samples[-repetitions:]
        else:
            samples = list(self._time(Engine(runner), test, repetitions, warm_up))
        rates = [1e9 * tokens / sample for sample in samples]
        return {
            **_NOT_APPLICABLE,
            **self._fields,
            **vars(test),
            "test_time": started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "avg_ns": round(statistics.fmean(samples)),
            "stddev_ns": round(_deviation(samples)),
            "avg_ts": round(statistics.fmean(rates), 6),
            "stddev_ts": round(_deviation(rates), 6),
            **self._versions,
            "tilewave_backend": runner.attention_backend() if test.flash_attn else "plain",
            "dtype": type_name(self._dtype),
            "format_version": FORMAT_VERSION,
            "samples_ns": samples,
            "samples_ts": [round(rate, 4) for rate in rates],
        }

    def _cache_format(self, test: Test) -> CacheFormat:
        k, v = test.formats
        return replace(CacheFormat.of(k, v, self._cache_specs, self._dtype), plain_attention=not test.flash_attn)

    def _time(self, engine: Engine, test: Test, repetitions: int, warm_up: bool) -> Iterator[int]:
        """Tokens are random, nothing is sampled, and each generated token waits for the device."""
        source = random.Random(0)

        def draw(count: int) -> list[int]:
            return [source.randrange(self._config.vocab_size) for _ in range(count)]

        def once(generated: int) -> int:
            request, prompt, tokens = Request(list(depth)), draw(test.n_prompt), draw(generated)
            engine.add(request)
            drain(engine)
            started = time.perf_counter_ns()
            request.tokens += prompt
            drain(engine)
            for token in tokens:
                request.tokens.append(token)
                drain(engine)
            ended = time.perf_counter_ns()
            engine.abort(request)
            return ended - started

        depth = draw(test.n_depth)
        if warm_up:
            once(min(test.n_gen, 1))
        return (once(test.n_gen) for _ in range(repetitions))


def placement_fields(blueprint: Blueprint) -> dict[str, int]:
    """As llama-bench reports them, where 99 layers stand for all."""
    placement, layers = blueprint.fit.placement, blueprint.skeleton.config.layers
    on_gpu = layers + 1 - placement.host_layers if placement.host_layers else 99
    return {"n_gpu_layers": 0 if blueprint.device.type == "cpu" else on_gpu, "n_cpu_moe": placement.host_expert_layers}


def drain(engine: Engine) -> None:
    """Compute every token that the engine has been given, and wait for the device."""
    while engine.busy:
        for event in engine.step():
            if event.error:
                raise event.error
        if engine.scheduler.waiting and engine.scheduler.is_stuck:
            raise OutOfMemoryError(f"out of memory on {engine.runner.device}: these sequences do not all fit at once")


# llama-bench's other fields, with the values that describe what tilewave does.
_NOT_APPLICABLE = {
    **{"cpu_mask": "0x0", "cpu_strict": False, "poll": 50, "split_mode": "layer", "main_gpu": 0},
    **{"no_kv_offload": False, "devices": "auto", "tensor_buft_overrides": "none"},
    **{"use_direct_io": False, "embeddings": False, "no_op_offload": 0, "no_host": False, "fit_target": 0},
    "fit_min_ctx": 0,
}


def _deviation(samples: list[Any]) -> float:
    return statistics.stdev(samples) if len(samples) > 1 else 0.0


def _model_type(source: Checkpoint, parameters: int) -> str:
    if isinstance(source, RandomCheckpoint):
        return source.description
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"
    kind = ""
    if isinstance(source, GgufCheckpoint):
        from gguf import LlamaFileType

        names = {member.value: member.name.partition("_")[2] for member in LlamaFileType}
        kind = names.get(source.metadata.get("general.file_type"), "")
    return f"{source.settings['model_type']} {size} {kind}".strip()
