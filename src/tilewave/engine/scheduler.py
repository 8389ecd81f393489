"""Continuous batching with chunked prefill: chooses each step's tokens."""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewave.engine.drafting.planner import Planner
from tilewave.engine.kv_cache.manager import CacheManager
from tilewave.engine.limits import Limits
from tilewave.engine.pacing import Pacing
from tilewave.engine.request import Chunk, Request
from tilewave.layers.cache import PAGE_SIZE
from tilewave.runtime.launch import ceil_div
from tilewave.vision.prompts import Span

MAX_FAILED_ALLOCATIONS = 8  # of a request that runs alone, with no token between them


@dataclass
class _Plan:
    """The step so far."""

    budget: int  # tokens
    drafts: dict[Request, int]
    chunks: dict[Request, Chunk] = field(default_factory=dict)


class Scheduler:
    """Requests start in the order of their arrival. Decoding goes first, and a short prompt passes a long one.

    When the KV cache is full, new requests wait, and the newest running ones are preempted, to be computed again later.
    With no `cache`, the runner keeps its own, and takes each prompt whole.
    """

    def __init__(self, limits: Limits, cache: CacheManager | None, planner: Planner | None = None) -> None:
        self._planner = planner
        self.cache = cache
        self.pacing = Pacing(limits)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.unfit: list[Request] = []  # that cannot run even alone, and that the engine must fail
        self._limits = limits
        self._free_rows = list(range(limits.sequences))
        self._is_full = False  # the first waiting request has found no room, and nothing has been released since

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or any(request.unscheduled for request in self.running)

    @property
    def is_stuck(self) -> bool:
        """Whether requests wait for room that only a client can free."""
        is_held = all(not request.unscheduled and not request.in_flight for request in self.running)
        return bool(self.waiting) and bool(self.running) and is_held and not self._may_admit()

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request.row >= 0:
            self._release(request, publish=request.finish_reason != "error")
        elif request in self.waiting:
            self.waiting.remove(request)
            self._is_full = False
        if not self.running and not self.waiting:
            self.pacing.rested()
            if self.cache:
                self.cache.pools.rested()

    def schedule(self) -> list[Chunk]:
        if not self.has_work:
            return []
        if self.cache:
            self.cache.begin_step()
        decoding = [request for request in self.running if request.is_decoding]
        prompts = [request for request in self.running if not request.is_decoding and request.unscheduled]
        requests = len(self.running) + len(self.waiting)
        budget = self.pacing.step_tokens(len(decoding), requests) if self.cache else self._limits.step_tokens
        plan = _Plan(budget, {} if prompts else self._drafts(decoding, budget))
        for request in decoding:
            self._take(request, plan)
        if not plan.drafts and (prompts or self.waiting):
            self._take_prompts(prompts, plan)
        return list(plan.chunks.values())

    def settle(self, chunk: Chunk, count: int) -> None:
        """A chunk has run, and `count` of the tokens that it sampled stand."""
        request = chunk.request
        request.in_flight -= 1 + chunk.drafts
        if request.row >= 0:
            request.confirmed += count - 1
            request.scheduled -= 1 + chunk.drafts - count

    def ran_out_of_memory(self, chunks: Sequence[Chunk]) -> None:
        """Their step has failed midway. Preempt every request, give memory back, and go on in smaller steps."""
        self.pacing.ran_out_of_memory(sum(chunk.end - chunk.start for chunk in chunks), len(chunks))
        if len(self.running) == 1:
            self.running[0].failed_allocations += 1
        while self.running:
            self._preempt(self.running[-1], publish=False)
        if self.cache:
            self.cache.forget_step()
            self.cache.pools.give_back()

    def _drafts(self, decoding: list[Request], budget: int) -> dict[Request, int]:
        """A step has prompts or drafts, and never both."""
        if not self._planner or not decoding or self._may_admit():
            return {}
        if any(request.spans and request.is_near_image(request.confirmed, request.length) for request in decoding):
            return {}
        return self._planner.plan(decoding, min(budget, self._limits.verified_tokens) - len(decoding))

    def _take_prompts(self, prompts: list[Request], plan: _Plan) -> None:
        for request in prompts:
            if request.unscheduled <= plan.budget // 2:
                self._take(request, plan)
        long = [request for request in prompts if request not in plan.chunks]
        if not long and not self.waiting:
            return
        if any(request.unscheduled > plan.budget for request in long):
            while plan.budget > 1 and (admitted := self._admit(most_tokens=plan.budget // 2)):
                self._take(admitted, plan)
        for request in long:
            self._take(request, plan)
        while plan.budget and (admitted := self._admit()):
            self._take(admitted, plan)

    def _take(self, request: Request, plan: _Plan) -> None:
        """Add the request's next chunk to the plan, if it has one and there is room."""
        if request.row < 0 or not (count := min(request.unscheduled, plan.budget)):
            return
        if request.spans and (cut := request.span_cut_at(request.scheduled + count)):
            count = self._up_to_an_edge(request, cut, plan)
            if not count:
                return
        if drafts := plan.drafts.get(request):
            count += min(drafts, request.allowance - 1)
        if not (count := self._reserve(request, count, plan)):
            return
        start, in_table = request.scheduled, request.is_decoding
        drafts, slack = count - 1 if in_table else 0, start - request.confirmed
        request.scheduled += count
        request.confirmed += count - drafts
        request.is_decoding = request.sampling is not None and request.scheduled >= request.length
        chunk = plan.chunks[request] = Chunk(
            request, start, start + count, request.is_decoding, in_table, drafts, slack, request.is_new
        )
        request.is_new = False
        plan.budget = max(plan.budget - count, 0)
        if self.cache:
            self.cache.publish(chunk)

    def _up_to_an_edge(self, request: Request, cut: Span, plan: _Plan) -> int:
        """A chunk that begins with such an image takes it whole, past the step's budget if need be."""
        if cut.start > request.scheduled:
            return cut.start - request.scheduled
        taken, count = sum(chunk.end - chunk.start for chunk in plan.chunks.values()), cut.end - request.scheduled
        return count if taken + count <= self._limits.step_tokens else 0

    def _reserve(self, request: Request, count: int, plan: _Plan) -> int:
        """Preempt newer requests until there is room. The newest waits instead, unless no other can run."""
        while self.cache and not (granted := self.cache.reserve(request, count)):
            newest = next(other for other in reversed(self.running) if other not in plan.chunks)
            if newest is request and plan.chunks:
                return 0
            if len(self.running) == 1 and request.span_cut_at(request.scheduled + 1):
                request.failed_allocations += 1
            self._preempt(newest, publish=True)
            if newest is request:
                return 0
        return granted if self.cache else count

    def _may_admit(self) -> bool:
        """A preempted request can come back no sooner than its last token is known."""
        has_row = len(self.running) < self.pacing.sequences
        return bool(self.waiting) and has_row and not self._is_full and not self.waiting[0].in_flight

    def _admit(self, most_tokens: float = float("inf")) -> Request | None:
        """Start the first waiting request, if it has at most that many tokens to compute and there is room for all."""
        while self._may_admit():
            request, cache = self.waiting[0], self.cache
            if (
                cache
                and request.spans
                and not cache.make_room_for_images(request.spans[0].picture.encoder.device_bytes)
            ):
                self._is_full = bool(self.running)
                self.unfit += [] if self.running else [self.waiting.popleft()]
                continue
            is_too_long = cache is not None and request.length > cache.most_tokens
            if is_too_long or request.failed_allocations >= MAX_FAILED_ALLOCATIONS:
                self.unfit.append(self.waiting.popleft())
                continue
            request.confirmed = request.published = 0
            block_hashes = cache.match(request) if cache else []
            if request.length - request.confirmed > most_tokens:
                return None
            if cache is None or cache.start(request, block_hashes):
                return self._run(self.waiting.popleft())
            cache.release(request, publish=False)
            if len(cache.match(request)) < len(block_hashes):  # some were lost, as when a file is damaged
                continue
            if self.running:
                self._is_full = True
            else:  # the memory that it needs may lie in another pool
                request.failed_allocations += 1
                cache.pools.clear_for(ceil_div(request.length, PAGE_SIZE))
        return None

    def _run(self, request: Request) -> Request:
        request.scheduled = request.confirmed
        if request.cached_tokens is None:
            request.cached_tokens = request.confirmed
        request.row, request.is_new = heapq.heappop(self._free_rows), True
        self.running.append(request)
        return request

    def _preempt(self, request: Request, *, publish: bool) -> None:
        self._release(request, publish=publish)
        self.waiting.appendleft(request)

    def _release(self, request: Request, *, publish: bool) -> None:
        if self.cache:
            self.cache.release(request, publish=publish)
        self.running.remove(request)
        heapq.heappush(self._free_rows, request.row)
        request.row, request.is_decoding = -1, False
        self._is_full = False
