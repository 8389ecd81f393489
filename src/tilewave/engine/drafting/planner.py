"""Chooses each step's drafts, for the most tokens in the least time.

It decides from counts and never from a clock, so a lone request with a seed takes the same steps every time.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tilewave.engine.buckets import at_least
from tilewave.engine.drafting.drafter import Drafter
from tilewave.engine.request import Chunk, Request

StepCost = Callable[[int, int], float]  # of a step with that many tokens and sequences, in steps of one token

_LENGTHS = (1, 2, 3, 7)  # each has CUDA graphs of its own
_LEAST_GAIN = 1.06
_MEMORY = 0.97  # what an outcome still counts for, a draft later
_PRIOR_WEIGHT = 1.5  # tokens
_FIRST_PAUSE, _LONGEST_PAUSE = 24, 1024  # steps, after which drafts that did not pay are tried again
_CAPTURE_STEPS = 24  # what a batch's new shape must be expected to have saved, before its CUDA graphs are captured


class Acceptance:
    """Of one kind of draft in one request."""

    _accepted: float
    _tried: float

    def __init__(self, prior: float) -> None:
        self._prior, self._pause = prior, _FIRST_PAUSE
        self._forget()

    @property
    def chance(self) -> float:
        return self._accepted / self._tried

    @property
    def is_doubtful(self) -> bool:
        return self._tried <= _PRIOR_WEIGHT and self._prior < 0.8

    def count(self, drafted: int, accepted: int) -> None:
        """The tokens after the first that was rejected say nothing."""
        self._accepted = _MEMORY * self._accepted + accepted
        self._tried = _MEMORY * self._tried + accepted + (accepted < drafted)
        self._unused = 0
        if self._accepted > _FIRST_PAUSE / 2:
            self._pause = _FIRST_PAUSE

    def pass_over(self) -> None:
        self._unused += 1
        if self._unused >= self._pause and self.chance < self._prior:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._forget()

    def _forget(self) -> None:
        self._accepted, self._tried, self._unused = self._prior * _PRIOR_WEIGHT, _PRIOR_WEIGHT, 0


class Draft(NamedTuple):
    drafter: Drafter
    acceptance: Acceptance
    tokens: int


class Planner:
    """Where several drafters write a request's row of the sequence table, the later one's draft stands."""

    def __init__(self, drafters: Sequence[Drafter], cost: StepCost, *, fixed: int | None, has_graphs: bool) -> None:
        self._drafters = drafters
        self._cost = cost
        self._fixed = fixed
        self._has_graphs = has_graphs
        self._acceptances: WeakKeyDictionary[Request, dict[str, Acceptance]] = WeakKeyDictionary()
        self._savings: defaultdict[tuple[int, ...], float] = defaultdict(float)
        self._planned: dict[Request, Draft] = {}

    def plan(self, requests: Sequence[Request], room: int) -> dict[Request, int]:
        """The tokens to draft for each of a step's requests, with at most `room` in all."""
        self._planned = {}
        if room >= len(requests) and (offers := {one: draft for one in requests if (draft := self._offer(one))}):
            longest = room // len(offers)
            if self._fixed:
                self._planned = {request: _cut(draft, min(self._fixed, longest)) for request, draft in offers.items()}
            else:
                self._planned = self._best(offers, len(requests), longest)
        return {request: draft.tokens for request, draft in self._planned.items()}

    def propose(self, chunks: Sequence[Chunk]) -> dict[Request, Acceptance]:
        """Queue the drafts of the step that was planned last. Returns what must count their outcomes."""
        drafting = [chunk for chunk in chunks if chunk.drafts]
        for drafter in self._drafters:
            if served := [chunk for chunk in drafting if self._planned[chunk.request].drafter is drafter]:
                drafter.propose(served)
        planned, self._planned = self._planned, {}
        return {chunk.request: planned[chunk.request].acceptance for chunk in drafting}

    def _offer(self, request: Request) -> Draft | None:
        if request.keep_logits or request.allowance < 2:
            return None
        drafts = []
        for drafter in self._drafters:
            if offer := drafter.offer(request):
                known = self._acceptances.setdefault(request, {})
                acceptance = known.get(offer.kind) or known.setdefault(offer.kind, Acceptance(offer.prior))
                acceptance.pass_over()
                drafts.append(Draft(drafter, acceptance, offer.most))
        return max(drafts, key=lambda draft: draft.acceptance.chance, default=None)

    def _best(self, offers: dict[Request, Draft], sequences: int, longest: int) -> dict[Request, Draft]:
        plain = sequences / self._cost(sequences, sequences)
        best: dict[Request, Draft] = {}
        best_gain, best_shape = _LEAST_GAIN, (0, 0, 0)
        for length in (length for length in _LENGTHS if length <= longest):
            drafts = {
                request: _cut(draft, 1 if draft.acceptance.is_doubtful else length)
                for request, draft in offers.items()
                if draft.acceptance.chance > 0.25
            }
            if not drafts:
                break
            tokens = sequences + sum(draft.tokens for draft in drafts.values())
            expected = sequences + sum(_expected(draft) for draft in drafts.values())
            drafting = max(draft.drafter.cost(draft.tokens) for draft in drafts.values())
            if (gain := expected / (self._cost(tokens, sequences) * (1 + drafting)) / plain) > best_gain:
                best, best_gain = drafts, gain
                best_shape = at_least(sequences), at_least(tokens), max(draft.tokens for draft in drafts.values())
        if best and sequences > 1 and self._has_graphs and self._savings[best_shape] < _CAPTURE_STEPS:
            self._savings[best_shape] += best_gain - 1
            return {}
        return best


def _cut(draft: Draft, length: int) -> Draft:
    return draft._replace(tokens=min(draft.tokens, length))


def _expected(draft: Draft) -> float:
    chance = min(draft.acceptance.chance, 0.999)
    return chance * (1 - chance**draft.tokens) / (1 - chance)
