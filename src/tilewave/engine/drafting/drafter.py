"""What the engine needs of whatever drafts tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tilewave.engine.request import Chunk, Request


class Offer(NamedTuple):
    kind: str  # a request's acceptance is counted apart for each
    prior: float  # the chance that a token is accepted, until the request has shown its own
    most: int  # tokens


class Drafter(Protocol):
    def offer(self, request: Request) -> Offer | None:
        """What it could draft for a request's next step. The last step's tokens may not be known yet."""

    def cost(self, tokens: int) -> float:
        """Of drafting that many for each request, as a share of the step that verifies them."""

    def propose(self, chunks: Sequence[Chunk]) -> None:
        """Queue drafts for these chunks of the step that is about to run, into the sequence table."""
