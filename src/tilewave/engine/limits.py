"""The bounds within which an engine runs."""

from dataclasses import dataclass

MAX_VERIFIED_TOKENS = 128  # in a step with drafts, since each has a row of logits
MAX_CAPTURED_TOKENS = 2304  # a longer step needs no CUDA graph, since the GPU takes longer than the host


@dataclass(frozen=True)
class Limits:
    context: int  # tokens in a sequence
    step_tokens: int = 2048  # which bounds the activations
    sequences: int = 256  # that run at once
    drafts: int = 0  # tokens that a sequence may draft in a step
    cache_tokens: int | None = None  # a fixed size for the pages of full attention
    device_bytes: int | None = None  # for all but the weights; None is what is free
    cache_ram: int | None = None  # bytes of host memory for prefixes that no request is using; None is the default

    @property
    def verified_tokens(self) -> int:
        """The most in a step with drafts."""
        return min(self.sequences * (1 + self.drafts), self.step_tokens, MAX_VERIFIED_TOKENS)
