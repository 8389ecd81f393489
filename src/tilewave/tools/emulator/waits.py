"""What a wave has asked of memory and not yet waited for. Results arrive at once here, so this finds a missing wait."""

from functools import reduce
from operator import or_
from typing import Literal, NamedTuple

Counter = Literal["memory", "lds", "scalar"]

TOUCHES_LDS = 1 << 2 * 640  # stands beside the bits of the registers


class Waits(NamedTuple):
    """For each access, the oldest first: the `Operand.bits` that it will write."""

    memory: tuple[int, ...] = ()
    lds: tuple[int, ...] = ()
    scalar: tuple[int, ...] = ()

    def pending(self, but: Counter | None = None) -> int:
        return reduce(
            or_, (bits for name, pending in zip(self._fields, self, strict=True) if name != but for bits in pending), 0
        )

    def issued(self, counter: Counter, bits: int) -> "Waits":
        earlier = getattr(self, counter)
        return self._replace(**{counter: (*earlier, bits)}) if earlier or bits else self

    def waited(self, counter: Counter, allowed: int) -> "Waits":
        """Until `allowed` accesses are left. Scalar loads return in any order, so only 0 proves one done."""
        if counter == "scalar" and allowed:
            return self
        return self._replace(**{counter: getattr(self, counter)[-allowed:] if allowed else ()})
