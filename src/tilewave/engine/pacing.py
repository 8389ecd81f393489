"""How large the next step may be: by time while replies are under way, and by memory after an allocation has failed."""

from tilewave.engine import buckets
from tilewave.engine.limits import Limits

STEP_SECONDS = 0.25
_EFFICIENT_TOKENS, _LONG_STEP_SHARE = 2048, 0.36  # a longer step gains less, so it gets that share of the time
_BUSY_REQUESTS = 16  # with fewer, a reply's steady pace matters more than that gain
_LEAST_TOKENS = 16
_CALM_STEPS = 64  # without a failure, after which steps may be twice as large again


class Pacing:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._timely_tokens = _LEAST_TOKENS
        self._tokens = limits.step_tokens
        self.sequences = limits.sequences
        self._calm_steps = 0

    def step_tokens(self, decoding: int, requests: int) -> int:
        """Beside that many decoding requests, of that many in all."""
        if not decoding:
            return self._tokens
        longer = int(self._timely_tokens * _LONG_STEP_SHARE) if requests >= _BUSY_REQUESTS else 0
        timely = min(self._timely_tokens, max(_EFFICIENT_TOKENS, longer))
        return min(self._tokens, max(buckets.at_most(timely), decoding + _LEAST_TOKENS))

    def measured(self, tokens: int, seconds: float) -> None:
        """A step with a prompt. A small one has much fixed cost, so being quick it cannot lower the limit."""
        estimate = int(tokens * STEP_SECONDS / max(seconds, 1e-6))
        is_telling = seconds > STEP_SECONDS or tokens >= self._timely_tokens
        self._timely_tokens = estimate if is_telling else max(estimate, self._timely_tokens)

    def ran(self) -> None:
        self._calm_steps += 1
        if self._calm_steps % _CALM_STEPS == 0:
            self._tokens = min(2 * self._tokens, self._limits.step_tokens)
            self.sequences = min(2 * self.sequences, self._limits.sequences)

    def ran_out_of_memory(self, tokens: int, sequences: int) -> None:
        self._tokens = min(self._tokens, max(buckets.at_most(tokens // 2), _LEAST_TOKENS))
        self.sequences = max(sequences // 2, 1)
        self._calm_steps = 0

    def rested(self) -> None:
        """No request is left, so the next ones start afresh."""
        self._tokens, self.sequences = self._limits.step_tokens, self._limits.sequences
