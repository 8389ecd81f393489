"""The engine: requests go in, and each step gives events. One thread drives it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave.engine.logprobs import StepLogprobs
from tilewave.engine.request import Chunk, Event, Request
from tilewave.engine.runner import Runner
from tilewave.engine.sampler import Sampler
from tilewave.engine.scheduler import Scheduler
from tilewave.errors import InvalidValueError, NumericalError, OutOfMemoryError
from tilewave.layers.cache import PAGE_SIZE
from tilewave.ops.sample.problem import NOT_FINITE
from tilewave.runtime.dispatch import portable
from tilewave.runtime.memory import allocating


class _Step(NamedTuple):
    """A step that is under way on the device."""

    chunks: list[Chunk]
    tokens: Tensor | None  # on the host, once `wait` has returned
    logits: dict[int, Tensor]
    logprobs: StepLogprobs | None
    errors: dict[int, Exception]  # by row, of those that failed alone
    wait: Callable[[], None]


class Engine:
    def __init__(self, runner: Runner, *, prefix_cache: bool = True) -> None:
        self.runner = runner
        self._scheduler = Scheduler(runner, prefix_cache)
        self._sampler = Sampler(runner.vocabulary, runner.device, portable(runner.backend))
        self._under_way: _Step | None = None

    @property
    def busy(self) -> bool:
        return self._under_way is not None or self._scheduler.has_work

    @property
    def pages_in_use(self) -> int:
        return sum(store.pool.size - store.pool.available for store in self._scheduler.stores)

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request: Request) -> None:
        """End a request. What it has computed stays in the prefix cache."""
        if request.finish_reason is None:
            request.finish_reason = "abort"
            self._scheduler.remove(request)

    def step(self) -> list[Event]:
        """Queue the next step, and report on the last. Where the runner does not run ahead, they are the same one."""
        chunks, too_long = self._scheduler.schedule()
        events = [self._fail(request, self._no_room(request)) for request in too_long]
        try:
            step = self._launch(chunks) if chunks else None
            if self.runner.runs_ahead:
                step, self._under_way = self._under_way, step
            if step:
                step.wait()
        except BaseException as error:  # the cache now lacks what the running requests count on
            return events + self._fail_running(error, chunks)
        return events + self._report(step) if step else events

    @torch.inference_mode()
    def _launch(self, chunks: list[Chunk]) -> _Step:
        runner, tokens, logprobs, errors = self.runner, None, None, {}
        with allocating("a pass of the model", 0, runner.device, "use fewer or shorter prompts"):
            settings = self._sampler.settings(chunks) if any(chunk.samples for chunk in chunks) else None
            logits = runner.run(chunks)
            if settings is not None:
                sampled = runner.sampled[: len(chunks)]
                logprobs = StepLogprobs(logits.last, chunks)
                errors = self._apply_grammars(logits.last, chunks)
                self._sampler(logits.last, chunks, settings, sampled)
                logprobs.choose(sampled)
                tokens = sampled.to("cpu", non_blocking=sampled.is_cuda, copy=True)
        for row, chunk in enumerate(chunks):
            chunk.request.awaited += chunk.samples
            chunk.request.row = row
        if runner.device.type != "cuda":
            return _Step(chunks, tokens, logits.kept, logprobs, errors, lambda: None)
        ended = torch.cuda.current_stream(runner.device).record_event()
        return _Step(chunks, tokens, logits.kept, logprobs, errors, ended.synchronize)

    def _apply_grammars(self, logits: Tensor, chunks: list[Chunk]) -> dict[int, Exception]:
        """A grammar needs the last step's token. This step's pass is already queued, so the device does not idle."""
        allowed, errors = {}, dict[int, Exception]()
        for row, (request, _, _, samples) in enumerate(chunks):
            if not samples or request.grammar is None:
                continue
            new = request.tokens[request.prompt_length + request.grammar.seen :]
            if request.awaited and self._under_way and self._under_way.tokens is not None:
                self._under_way.wait()
                new.append(max(int(self._under_way.tokens[request.row]), 0))
            try:
                allowed[row] = request.grammar.allowed(new)
            except InvalidValueError as error:
                errors[row] = error
        if allowed:
            self._sampler.forbid(logits, allowed)
        return errors

    def _report(self, step: _Step) -> list[Event]:
        events, now = [], time.perf_counter()
        tokens = [] if step.tokens is None else step.tokens.tolist()
        for row, (request, start, _, samples) in enumerate(step.chunks):
            if request.finish_reason:  # it ended while this step was under way
                continue
            request.awaited -= samples
            logits = step.logits.get(row)
            if row in step.errors:
                events.append(self._fail(request, step.errors[row]))
            elif (samples and tokens[row] == NOT_FINITE) or (logits is not None and not logits.isfinite().all()):
                events.append(self._fail(request, self._not_finite()))
            elif samples:
                text = request.append(tokens[row])
                scored = step.logprobs.of(row) if step.logprobs else None
                events.append(
                    Event(request, now, tokens[row], text, request.finish_reason, logits, start, None, scored)
                )
                if request.finish_reason:
                    self._scheduler.remove(request)
            elif logits is not None:
                events.append(Event(request, now, logits=logits, position=start))
        return events

    def _fail(self, request: Request, error: BaseException) -> Event:
        request.finish_reason = "error"
        self._scheduler.remove(request)
        return Event(request, time.perf_counter(), finish_reason="error", error=error)

    def _fail_running(self, error: BaseException, chunks: list[Chunk]) -> list[Event]:
        lost = [chunk.request for chunk in chunks + (self._under_way.chunks if self._under_way else [])]
        self._under_way = None
        requests = dict.fromkeys(self._scheduler.running + lost)
        events = [self._fail(request, error) for request in requests if not request.finish_reason]
        for store in self._scheduler.stores:
            store.pool.withdraw_all()
        return events

    def _no_room(self, request: Request) -> OutOfMemoryError:
        room = self._scheduler.stores[0].pool.size * PAGE_SIZE
        return OutOfMemoryError(
            f"out of memory on {self.runner.device}: a sequence needs a cache of {request.length} tokens, and there is "
            f"room for {room}; use a shorter prompt, a q8_0 cache or more cache_tokens"
        )

    def _not_finite(self) -> NumericalError:
        cause = "the weights are probably damaged, and hold NaN or infinity"
        if self.runner.dtype == torch.float16:
            cause = "probably an activation passed 65504, the limit of float16; use the dtype bfloat16 or float32"
            cause += ". If that fails too, the weights are damaged"
        return NumericalError(f"the model's logits are not finite: {cause}")
