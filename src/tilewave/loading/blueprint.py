"""A checkpoint that has been checked against its architecture, and the steps from there to a runner."""

import warnings
from collections.abc import Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
from rich.console import Console
from rich.progress import Progress

from tilewave import models
from tilewave import target as targets
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.read_ahead import read_ahead
from tilewave.checkpoints.weights import Layout, WeightLoader
from tilewave.engine import warm_up
from tilewave.engine.buckets import StepSize
from tilewave.engine.device_memory import CONTEXT_BYTES, working_bytes
from tilewave.engine.graphs import Graphs
from tilewave.engine.kv_cache.memory import step_tokens
from tilewave.engine.limits import Limits
from tilewave.engine.native_runner import NativeRunner
from tilewave.errors import FallbackWarning, InvalidValueError, ModelError, OutOfMemoryError, UnsupportedError
from tilewave.formats.qtensor import Stored
from tilewave.layers.cache import CacheFormat
from tilewave.layers.decoder import Decoder
from tilewave.loading import drafts
from tilewave.loading.fitting import Fit, fit, fit_on_several
from tilewave.loading.options import LoadOptions
from tilewave.loading.precision import activation_type, rounding, sixteen_bit_type
from tilewave.offload import splitting
from tilewave.offload.host_weights import HostWeights
from tilewave.offload.placement import Needs, Placement
from tilewave.runtime import memory, virtual_memory
from tilewave.runtime.backends import kernel_target
from tilewave.runtime.cpu.isa import host
from tilewave.runtime.preference import Preference

_META = torch.device("meta")
_MOST_DRAFTED = 7  # tokens, where their count adapts
_LEAST_ROOM_BESIDE_A_DRAFT = 3  # times its weights
_LONG_STEPS, _LONG_STEP_PROCESSORS = (8192, 4096), 80  # on a smaller GPU such a step would take many seconds
_LONG_STEP_SHARE = 0.2  # of what the weights leave, that such a step may take with its KV cache


@dataclass(frozen=True)
class Blueprint:
    """Nothing is allocated yet."""

    options: LoadOptions
    architecture: models.Architecture
    skeleton: Decoder  # on the meta device
    weights: WeightLoader  # which knows what the skeleton asked for
    device: torch.device
    layout: Layout
    draft: drafts.DraftBlueprint | None = None
    draft_tokens: int = 0  # the most for a request in a step

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: LoadOptions) -> Self:
        architecture = models.architecture(checkpoint)
        if architecture is None:
            name, known = checkpoint.settings.get("model_type"), ", ".join(models.known(checkpoint))
            raise ModelError(f"{checkpoint.description}: the architecture is {name!r:.40}; tilewave runs {known}")
        device, backend = options.chosen_device(), options.backend
        dtype = activation_type(options, device, checkpoint)
        layout: Layout = "file" if _has_cpu_kernels(device, backend) else "planes"
        rounds = rounding(options, device, checkpoint, dtype) if layout == "file" or device.type == "cuda" else None
        preference = Preference(None if backend == "cpu" else backend, rounds)
        weights = WeightLoader(checkpoint, _META, dtype, layout=layout, preference=preference)
        skeleton = architecture.build(weights)
        weights.report_the_rest()
        # PyTorch unpacks slowly, so without the kernels it is done once, if there is room.
        has_target = not isinstance(kernel_target("triton", device, None, forced=False), str)
        has_kernels = backend != "torch" and (has_target or backend is not None or layout == "file")
        has_room = (
            weights.parameters * dtype.itemsize <= 0.6 * (_room(options, device) or 0) and not options.is_placed_by_hand
        )
        is_free_to_move = options.device is None and backend is None and not options.is_placed_by_hand
        if not has_kernels and not has_room and weights.is_quantized and is_free_to_move and _fits_a_cpu(weights):
            message = f"the model runs on the CPU, since {device} has no kernels and no room for it unpacked"
            warnings.warn(message, FallbackWarning, stacklevel=4)
            return cls.of(checkpoint, replace(options, device="cpu"))
        return cls(
            options, architecture, skeleton, weights, device, layout if has_kernels or not has_room else "values"
        )

    def with_drafts(self) -> Self:
        """As the options ask. A network that nobody named is left out where it would crowd out the KV cache."""
        options = self.options
        if options.draft is None:
            return self
        plain = replace(self, draft_tokens=options.draft_tokens or _MOST_DRAFTED)
        if (draft := drafts.find(self.weights.checkpoint, self.skeleton, options)) is None:
            return plain
        drafting = replace(plain, draft=draft, skeleton=replace(self.skeleton, draft=draft.skeleton))
        left = (_room(options, self.device) or float("inf")) - drafting.weight_bytes
        is_crowded = left < _LEAST_ROOM_BESIDE_A_DRAFT * (drafting.weight_bytes - self.weight_bytes)
        if options.draft == "auto" and is_crowded and not self.fit.description:
            warnings.warn("the model's draft is not used, since memory is short", FallbackWarning, stacklevel=4)
            return plain
        return drafting

    @property
    def weight_bytes(self) -> int:
        loaders = [self.weights, self.draft.weights] if self.draft else [self.weights]
        return sum(
            one.parameters * one.dtype.itemsize if self.layout == "values" else one.loaded_bytes for one in loaders
        )

    @cached_property
    def fit(self) -> Fit:
        """What lies in host memory. Only a GPU has such a choice."""
        if self.device.type != "cuda":
            return Fit(Placement(), Needs(self.weight_bytes, 0))
        model, room = (
            (self.skeleton, self.weight_bytes, self.cache_format(), self.options),
            _room(self.options, self.device),
        )
        can_unmap = virtual_memory.granularity(self.device) > 0
        alone = partial(fit, *model, room or 0, is_unified=self._is_unified, can_unmap=can_unmap)
        if not (others := _other_gpus(self.options, self.device, self.skeleton.config.layers)):
            return alone()
        if self.options.gpu_layers is not None and self.options.gpu_layers <= self.skeleton.config.layers:
            raise UnsupportedError("tensor_split needs every layer on a GPU; leave out gpu_layers (-ngl)")
        with suppress(OutOfMemoryError):  # asking another GPU what is free would take some of its memory
            if not self.options.tensor_split and not (whole := alone()).placement and self.weight_bytes < (room or 0):
                return whole
        return fit_on_several(*model, {gpu: memory.available(gpu) or 0 for gpu in (self.device, *others)}) or alone()

    def distinct_layers(self) -> list[int]:
        """The first of each kind, by its weights and its KV cache."""
        weights = self.weights.layer_weights()
        kinds = [(weights.get(layer), block.cache_spec) for layer, block in enumerate(self.skeleton.blocks)]
        return sorted({kinds.index(kind) for kind in kinds})

    def cache_format(self) -> CacheFormat:
        """Where a CPU rounds the activations to 8 bits, the KV cache has 16 by default, as in llama.cpp."""
        formats, dtype = self.options.cache_formats(), self.skeleton.dtype
        is_rounded = self.layout == "file" and self.weights.preference.rounds_activations and self.weights.is_quantized
        if is_rounded and dtype == torch.float32 and None in formats:
            dtype = sixteen_bit_type(self.weights.checkpoint)
        return CacheFormat.of(*formats, self.skeleton.cache_specs, dtype)

    def limits(self, format: CacheFormat) -> Limits:
        options, allowed = self.options, _allowed_bytes(self.options, self.device)
        weight_bytes = self.fit.needs.gpu
        if allowed is not None and allowed <= weight_bytes:
            raise OutOfMemoryError(
                f"out of memory on {self.device}: the weights need {memory.in_words(weight_bytes)} and the driver "
                f"{memory.in_words(CONTEXT_BYTES)}, and gpu_memory is {memory.in_words(allowed + CONTEXT_BYTES)}"
            )
        if self.layout == "file":  # Linux counts a mapped file's pages as free, and would drop them for the KV cache
            allowed = memory.on_host()
        limits = Limits(
            options.context or self.skeleton.config.trained_context,
            drafts=self.draft_tokens,
            cache_tokens=options.cache_tokens,
            device_bytes=allowed and allowed - weight_bytes,
            cache_ram=options.bytes_of("cache_ram"),
        )
        tokens = options.step_tokens or self.fit.step_tokens or self._step_tokens(format, limits)
        return replace(limits, step_tokens=tokens, sequences=min(options.sequences, tokens))

    def runner(self, steps: Sequence[StepSize] | None = None) -> NativeRunner:
        """Read the weights, and capture the CUDA graphs of one sequence. A benchmark names its `steps` instead."""
        format = self.cache_format()
        limits, before = self.limits(format), memory.reserved(self.device)
        usual = warm_up.of_one_sequence(limits) + warm_up.of_batches(limits) + warm_up.with_drafts(limits)
        decoder = self.load(format, limits, usual if steps is None else steps)
        if limits.device_bytes is not None:  # PyTorch's blocks may have gaps between the weights
            mapped = decoder.elastic.mapped_bytes if decoder.elastic else 0
            gaps = max(memory.reserved(self.device) - before + mapped - self.fit.needs.gpu, 0)
            limits = replace(limits, device_bytes=limits.device_bytes - gaps)
        runner = NativeRunner(decoder, format, limits)
        # With the torch back end, a CUDA graph takes seconds.
        if steps is None and isinstance(runner.graphs, Graphs) and runner.attention_backend() != "torch":
            warm_up.capture(runner, may_shorten=self.options.step_tokens is None)
        return runner

    def load(self, format: CacheFormat, limits: Limits, steps: Sequence[StepSize]) -> Decoder:
        """Read the weights, and meanwhile compile the kernels of `steps`."""
        other = "a 16-bit dtype" if self.weights.dtype.itemsize > 2 else "another device"
        advice = f"use a smaller or more quantized model, or {other}"
        on_host = self._host_weights()
        with memory.allocating("the model", self.fit.needs.gpu, self.device, advice):
            builds = warm_up.begin_compiling(self.skeleton, format, limits, self.device, steps, self.distinct_layers())
            console = Console(stderr=True)
            try:
                with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
                    decoder = self._read_weights(progress, on_host)
                    if self.draft:
                        decoder = replace(decoder, draft=self.draft.load(decoder))
                    if builds:
                        for build in progress.track(as_completed(builds), len(builds), description="Compiling kernels"):
                            build.result()
            except BaseException:  # Python would wait for them at exit
                for build in builds:
                    build.cancel()
                raise
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # the buffers of repacking, which are larger than a step needs
            if on_host:
                on_host.allocate()
        return decoder

    @property
    def _is_unified(self) -> bool:
        return self.device.type == "cuda" and memory.shares_host_memory(self.device)

    def _step_tokens(self, format: CacheFormat, limits: Limits) -> int:
        """Longer steps give each expert more rows, and fill a large GPU's last wave better."""
        target = targets.installed(self.device.index) if self.device.type == "cuda" else None
        if target and target.processors >= _LONG_STEP_PROCESSORS and not self.fit.description:
            left = (_room(self.options, self.device) or 0) - self.weight_bytes
            for tokens in _LONG_STEPS:
                cost = working_bytes(self.skeleton, format, tokens, tokens, 0)
                if tokens <= limits.context and cost <= _LONG_STEP_SHARE * left:
                    return tokens
        return step_tokens(self.skeleton.cache_specs, format, limits)

    def _host_weights(self) -> HostWeights | None:
        if not self.fit.placement:
            return None
        rounds = self.skeleton.dtype != torch.float32 and self.options.activation_bits != 16
        return HostWeights(self.fit.placement, self.device, is_unified=self._is_unified, rounds=rounds)

    def _read_weights(self, progress: Progress, on_host: HostWeights | None) -> Decoder:
        checked = self.weights
        task = progress.add_task("Loading weights", total=checked.parameters)

        def counted(name: str) -> Stored:
            tensor = read(name)
            progress.advance(task, tensor.shape.numel())
            return tensor

        with read_ahead(checked.checkpoint, checked.names, self.device) as read:
            weights = WeightLoader(
                checked.checkpoint,
                self.device,
                checked.dtype,
                layout=self.layout,
                preference=checked.preference,
                read=counted,
            )
            if stages := self.fit.stages:
                weights.place = partial(splitting.place, stages)
                return replace(self.architecture.build(weights), stages=stages)
            if on_host is None:
                return self.architecture.build(weights)
            weights.place = on_host.place
            return on_host.finish(self.architecture.build(weights))


def _has_cpu_kernels(device: torch.device, backend: str | None) -> bool:
    if backend not in (None, "cpu"):
        return False
    outcome = host() if device.type == "cpu" else f"the device is {device}"
    if backend and isinstance(outcome, str):
        raise UnsupportedError(f"backend='cpu' cannot run this model: {outcome}")
    return not isinstance(outcome, str)


def _fits_a_cpu(weights: WeightLoader) -> bool:
    """Whose kernels read each packed weight once, where PyTorch would unpack it again for every token."""
    return _has_cpu_kernels(torch.device("cpu"), None) and weights.loaded_bytes < memory.on_host()


def _other_gpus(options: LoadOptions, device: torch.device, layers: int) -> list[torch.device]:
    """Those that may take layers. Naming a device, a limit or a placement keeps a model to one."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count()) if index != device.index]
    if shares := options.tensor_split:
        if len(shares) > len(gpus) + 1:
            raise InvalidValueError(f"tensor_split has {len(shares)} shares, and there are {len(gpus) + 1} GPUs")
        return [gpu for gpu in gpus if gpu.index < len(shares) and shares[gpu.index]]
    is_all = options.gpu_layers is None or options.gpu_layers > layers
    if (
        options.device not in (None, "cuda")
        or not is_all
        or options.cpu_expert_layers
        or options.gpu_memory is not None
    ):
        return []
    return [gpu for gpu in gpus if targets.installed(gpu.index) and not memory.shares_host_memory(gpu)]


def _room(options: LoadOptions, device: torch.device) -> int | None:
    """For tensors, where that is known."""
    return min(
        (size for size in (memory.available(device), _allowed_bytes(options, device)) if size is not None), default=None
    )


def _allowed_bytes(options: LoadOptions, device: torch.device) -> int | None:
    """What `gpu_memory` leaves for tensors."""
    size = options.bytes_of("gpu_memory")
    return None if size is None or device.type == "cpu" else size - CONTEXT_BYTES
