"""The engine: requests go in, and each step gives events. One thread at a time drives it."""

import time
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tilewave.engine.drafting.planner import Planner
from tilewave.engine.grammar import masks_along
from tilewave.engine.kv_cache.block_files import BlockFiles
from tilewave.engine.logprobs import StepLogprobs, prompt_logprobs
from tilewave.engine.request import Chunk, Event, Request
from tilewave.engine.runner import Runner
from tilewave.engine.sampler import LogitRow, Sampler, logit_rows
from tilewave.engine.scheduler import Scheduler
from tilewave.engine.step import QueuedStep
from tilewave.errors import InvalidValueError, NumericalError, OutOfMemoryError
from tilewave.ops.sample.problem import NOT_FINITE
from tilewave.runtime import memory
from tilewave.runtime.transfers import download


class Engine:
    def __init__(
        self,
        runner: Runner,
        *,
        prefix_cache: bool = True,
        suppressed_tokens: Collection[int] = (),
        planner: Planner | None = None,
        files: BlockFiles | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.limits, runner.cache_manager(prefix_cache, files), planner)
        self._sampler = Sampler(runner.vocabulary, runner.table, suppressed_tokens, runner.preference)
        self._planner = planner
        self._under_way: QueuedStep | None = None

    @property
    def busy(self) -> bool:
        cache = self.scheduler.cache
        return self._under_way is not None or self.scheduler.has_work or bool(cache and cache.pools.has_unwritten)

    @property
    def blocks_in_use(self) -> int:
        return self.scheduler.cache.blocks_in_use if self.scheduler.cache else 0

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        """End a request. What it has computed stays in the prefix cache."""
        if request.finish_reason is None:
            request.finish_reason = "abort"
            self.scheduler.remove(request)

    def step(self) -> list[Event]:
        """Queue the next step, and report on the last. Where the runner does not run ahead, they are the same one."""
        if (cache := self.scheduler.cache) and cache.pools.has_unwritten and not self.scheduler.waiting:
            cache.pools.write_some(is_idle=not self.scheduler.running)
        chunks, unfit = self.scheduler.schedule(), self.scheduler.unfit
        events = [self._fail(request, self._no_room(request)) for request in unfit]
        unfit.clear()
        try:
            step = self._try_to_launch(chunks) if chunks else None
            if self.runner.runs_ahead:
                step, self._under_way = self._under_way, step
            if step:
                step.wait()
        except BaseException as error:  # the KV cache now lacks what the running requests count on
            return events + self._fail_running(error)
        return [*events, *self._report(step)] if step else events

    def write_prompts(self) -> None:
        """All that the prefix cache has yet to put on disk."""
        while (cache := self.scheduler.cache) and cache.pools.has_unwritten:
            cache.pools.write_some(is_idle=True)

    def _try_to_launch(self, chunks: list[Chunk]) -> QueuedStep | None:
        try:
            return self._launch(chunks)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_exhaustion(error):
                raise
        self.scheduler.ran_out_of_memory(chunks)  # out here, since the error's traceback holds the step's tensors
        return None

    @torch.inference_mode()
    def _launch(self, chunks: list[Chunk]) -> QueuedStep:
        runner, warm_up_seconds = self.runner, self.runner.warm_up_seconds
        step = QueuedStep(chunks, runner.device)
        rows = logit_rows(chunks) if any(chunk.samples for chunk in chunks) else []
        settings = self._sampler.settings(rows) if rows else None
        logits, step.logits = runner.run(chunks, partial(self._propose, step))
        if settings is not None:
            self._sample(step, rows, logits, settings)
        step.end()
        step.is_typical = runner.warm_up_seconds == warm_up_seconds
        for chunk in chunks:
            chunk.request.in_flight += chunk.samples + chunk.drafts
        return step

    def _propose(self, step: QueuedStep) -> None:
        assert self._planner
        step.acceptances = self._planner.propose(step.chunks)
        if any(chunk.drafts and chunk.request.constraint for chunk in step.chunks):
            step.copy_drafts(self.runner.table)

    def _sample(self, step: QueuedStep, rows: list[LogitRow], logits: Tensor, settings: Tensor) -> None:
        """Sample after every draft as if it were right, and accept those that match."""
        runner, sampled = self.runner, self.runner.sampled[: len(rows)]
        asking = ((index, row.chunk.request.top_logprobs) for index, row in enumerate(rows) if row.chunk.samples)
        if top_counts := {index: count for index, count in asking if count is not None}:
            step.logprobs = StepLogprobs(logits, top_counts)
        self._apply_constraints(step, rows, logits)
        self._choose(rows, logits, settings, sampled)
        step.sampled = download(sampled)
        counts = runner.advance()
        if len(rows) > len(step.chunks):
            step.counts = download(counts)
        self._sampler.penalties.count(sampled, counts)
        if step.logprobs:
            step.logprobs.choose(sampled)

    def _choose(self, rows: Sequence[LogitRow], logits: Tensor, settings: Tensor, sampled: Tensor) -> None:
        self._sampler(logits, [chunk for chunk, depth in rows if not depth], settings, sampled)

    def _apply_constraints(self, step: QueuedStep, rows: Sequence[LogitRow], logits: Tensor) -> None:
        """They need the last step's tokens. This step's pass is already queued, so the device does not idle."""
        allowed, unreported = dict[int, np.ndarray](), None
        for index, (chunk, depth) in enumerate(rows):
            request = chunk.request
            if depth or not chunk.samples or request.constraint is None:
                continue
            if request.in_flight and self._under_way:
                self._under_way.wait()
                unreported = unreported or self._under_way.new_tokens()
                for token in unreported[request][1][request.constrained - request.generated :]:
                    request.constrain(max(token, 0))
            try:
                masks = masks_along(
                    request.constraint, step.drafts_of(chunk) if chunk.drafts else (), request.stop_tokens
                )
                allowed |= {row: mask for row, mask in enumerate(masks, index) if mask is not None}
            except InvalidValueError as error:
                step.errors[request] = error
        if allowed:
            self._sampler.forbid(logits, allowed)

    def _report(self, step: QueuedStep) -> Iterator[Event]:
        now, new_tokens = time.perf_counter(), step.new_tokens()
        self.scheduler.pacing.ran()
        if step.has_prompt and step.is_typical:
            self.scheduler.pacing.measured(step.tokens, step.seconds())
        for index, chunk in enumerate(step.chunks):
            request, logits = chunk.request, step.logits.get(index)
            if request.finish_reason:  # it ended while this step was under way
                continue
            first_row, tokens = new_tokens.get(request, (0, []))
            if request in step.errors:
                yield self._fail(request, step.errors[request])
                continue
            if logits is not None and not logits.isfinite().all():
                yield self._fail(request, self._not_finite())
                continue
            if logits is not None and request.pooling:
                yield from self._pool(chunk, logits, now)
                continue
            if logits is not None and request.scores_prompt:
                scores, logits = prompt_logprobs(chunk, logits), None
                yield from [Event(request, now, position=chunk.start, prompt_logprobs=scores)] if scores else ()
            if not chunk.samples:
                yield from [Event(request, now, logits=logits, position=chunk.start)] if logits is not None else ()
                continue
            self.scheduler.settle(chunk, len(tokens))
            request.drafted_tokens += chunk.drafts
            request.accepted_tokens += len(tokens) - 1
            if chunk.drafts:
                step.acceptances[request].count(chunk.drafts, len(tokens) - 1)
            for row, token in enumerate(tokens, first_row):
                if token == NOT_FINITE:
                    yield self._fail(request, self._not_finite())
                    break
                text, logprobs = request.append(token), step.logprobs.of(row) if step.logprobs else None
                yield Event(request, now, token, text, request.finish_reason, logits, chunk.start, None, logprobs)
                if request.finish_reason:
                    self.scheduler.remove(request)
                    break

    def _pool(self, chunk: Chunk, states: Tensor, now: float) -> Iterator[Event]:
        """A request that was preempted starts again."""
        request, earlier = chunk.request, chunk.request.pooled
        request.pooled = (
            states + earlier if request.pooling == "mean" and chunk.start and earlier is not None else states
        )
        if chunk.end == len(request.tokens):
            request.finish_reason = "stop"
            self.scheduler.remove(request)
            yield Event(request, now, finish_reason="stop")

    def _fail(self, request: Request, error: BaseException) -> Event:
        request.finish_reason = "error"
        self.scheduler.remove(request)
        return Event(request, time.perf_counter(), finish_reason="error", error=error)

    def _fail_running(self, error: BaseException) -> list[Event]:
        self._under_way = None
        preempted = [request for request in self.scheduler.waiting if request.in_flight]  # whose token is lost too
        events = [self._fail(request, error) for request in self.scheduler.running + preempted]
        if self.scheduler.cache:
            self.scheduler.cache.forget_all()
        return events

    def _no_room(self, request: Request) -> OutOfMemoryError:
        cache, cause = self.scheduler.cache, f"a sequence of {request.length} tokens does not fit in what is free now"
        advice = "shorten the prompt, or stop other programs that use the device"
        if cache and request.length > cache.most_tokens:
            cause = f"a sequence needs a KV cache of {request.length} tokens, and there is room for {cache.most_tokens}"
            advice = "shorten the prompt, use a q8_0 KV cache, or raise cache_tokens or gpu_memory if they are set"
        if cache and request.spans and not cache.has_room_for_images:
            cause = f"the vision tower needs {memory.in_words(request.spans[0].picture.encoder.device_bytes)}"
            advice = "raise gpu_memory if that is set, or leave more of the model in host memory (-ncmoe, -ngl)"
        return OutOfMemoryError(f"out of memory on {self.runner.device}: {cause}; {advice}")

    def _not_finite(self) -> NumericalError:
        cause = "the weights are probably damaged, and hold NaN or infinity"
        if self.runner.dtype == torch.float16:
            cause = "probably an activation passed 65504, the limit of float16; use the dtype bfloat16 or float32"
            cause += ". If that fails too, the weights are damaged"
        return NumericalError(f"the model's logits are not finite: {cause}")
