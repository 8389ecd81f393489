"""Times a model's prompts and generation by llama-bench's method."""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import torch

from tilewave import __version__
from tilewave.models import gguf, kv, loading
from tilewave.models.engine import Engine
from tilewave.models.memory import allocating
from tilewave.models.synthetic import RandomModel
from tilewave.runtime.buffer import type_name
from tilewave.tools import machine
from tilewave.tools.doctor.system import processor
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


class Bench:
    """One loaded model."""

    def __init__(
        self, name: str, device: torch.device, dtype: str | None, backend: str | None, mmap: bool, first: Test
    ) -> None:
        source = loading.find(name, mmap)
        self._device, of_cache = device, kv.float_type(_formats(first))
        self._dtype = loading.weight_type(dtype, device, source.config.source, of_cache)
        self._decoder, assembly = loading.load_decoder(source, device, self._dtype, backend)
        host, is_gpu = machine.describe(device), device.type != "cpu"
        self._fields = {
            "build_commit": f"tilewave-{__version__}",
            "build_number": 0,
            "cpu_info": processor(),
            "gpu_info": host["device"] if is_gpu else "",
            "backends": ("ROCm" if torch.version.hip else "CUDA") if device.type == "cuda" else device.type.upper(),
            "model_filename": name,
            "model_type": _model_type(source, assembly.parameters),
            "model_size": assembly.stored_bytes,
            "model_n_params": assembly.parameters,
            "n_gpu_layers": 99 if is_gpu else 0,
            "use_mmap": mmap,
        }
        self._versions = {f"{name}_version": host[name] or "" for name in ("tilewave", "torch", "triton")}

    def run(self, test: Test, repetitions: int, warm_up: bool) -> dict[str, Any]:
        torch.set_num_threads(test.n_threads)
        config, tokens = self._decoder.config, test.n_prompt + test.n_gen
        caching = kv.Caching.of([*_formats(test)], config.head_size, self._dtype, self._device)
        chunk = min(test.n_batch, test.n_ubatch)
        engine = Engine(self._decoder, replace(caching, fused=test.flash_attn), [test.n_depth + tokens], chunk)
        started = datetime.now(UTC)
        with allocating("a pass of the model", 0, self._device, "use a smaller depth or -ub"):
            engine.reserve([test.n_depth + tokens])
            samples = list(self._time(engine, test, repetitions, warm_up))
        rates = [1e9 * tokens / sample for sample in samples]
        return {
            **self._fields,
            **_NOT_APPLICABLE,
            **vars(test),
            "test_time": started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "avg_ns": round(statistics.fmean(samples)),
            "stddev_ns": round(_deviation(samples)),
            "avg_ts": round(statistics.fmean(rates), 6),
            "stddev_ts": round(_deviation(rates), 6),
            **self._versions,
            "tilewave_backend": engine.backend() if test.flash_attn else "plain",
            "dtype": type_name(self._dtype),
            "format_version": FORMAT_VERSION,
            "samples_ns": samples,
            "samples_ts": [round(rate, 4) for rate in rates],
        }

    def _time(self, engine: Engine, test: Test, repetitions: int, warm_up: bool) -> Iterator[int]:
        """Tokens are random, nothing is sampled, and each generated token waits for the device."""
        source = random.Random(0)

        def draw(count: int) -> list[int]:
            return [source.randrange(self._decoder.config.vocabulary) for _ in range(count)]

        def once(generated: int) -> int:
            del engine.tokens[0][test.n_depth :]
            prompt, tokens = draw(test.n_prompt), draw(generated)
            self._wait()
            started = time.perf_counter_ns()
            if prompt:
                engine.last_logits([prompt])
                self._wait()
            for token in tokens:
                engine.decode([token])
                self._wait()
            return time.perf_counter_ns() - started

        if test.n_depth:
            engine.last_logits([draw(test.n_depth)])
        if warm_up:
            once(min(test.n_gen, 1))
        return (once(test.n_gen) for _ in range(repetitions))

    def _wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


# llama-bench's other fields, with the values that describe what tilewave does.
_NOT_APPLICABLE = {
    **{"cpu_mask": "0x0", "cpu_strict": False, "poll": 50, "n_cpu_moe": 0, "split_mode": "layer", "main_gpu": 0},
    **{"no_kv_offload": False, "devices": "auto", "tensor_split": "0.00", "tensor_buft_overrides": "none"},
    **{"use_direct_io": False, "embeddings": False, "no_op_offload": 0, "no_host": False, "fit_target": 0},
    "fit_min_ctx": 0,
}


def _formats(test: Test) -> list[Any]:
    return [kv.cache_format("-ctk", test.type_k), kv.cache_format("-ctv", test.type_v)]


def _deviation(samples: list[Any]) -> float:
    return statistics.stdev(samples) if len(samples) > 1 else 0.0


def _model_type(source: Any, parameters: int) -> str:
    if isinstance(source, RandomModel):
        return source.description
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"
    kind = ""
    if isinstance(source, gguf.GgufFile):
        from gguf import LlamaFileType

        names = {member.value: member.name.partition("_")[2] for member in LlamaFileType}
        kind = names.get(source.metadata.get("general.file_type"), "")
    return f"{source.config.source['model_type']} {size} {kind}".strip()
