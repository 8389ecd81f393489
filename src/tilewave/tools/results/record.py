"""One measurement, from whatever file it came."""

import re
from dataclasses import dataclass, field

from tilewave.errors import InvalidValueError

MAX_TEXT = 300  # characters kept of a name or a setting


@dataclass
class Measurement:
    """`facts` describe the run that it belongs to, and `settings` the test within that run."""

    model: str
    test: str  # "pp512 @ d4096", or a case of bench-ops
    mean: float  # tokens or calls a second: more is better
    deviation: float | None = None
    unit: str = "t/s"
    time: str = ""
    model_keys: frozenset[str] = frozenset()  # other names by which the same model is known
    settings: dict[str, str] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    is_batched: bool = False

    def __post_init__(self) -> None:
        if not 1e-9 < self.mean < 1e15 or not 0 <= (self.deviation or 0) < 1e15:
            raise InvalidValueError(
                f"the speed of {self.test!r:.60} is {self.mean} ± {self.deviation}; it must be above 0"
            )
        self.model, self.test = self.model[:MAX_TEXT], self.test[:MAX_TEXT]
        self.settings = {name[:MAX_TEXT]: value[:MAX_TEXT] for name, value in self.settings.items()}
        self.facts = {name[:MAX_TEXT]: value[:MAX_TEXT] for name, value in self.facts.items() if value}

    @property
    def depth(self) -> int:
        found = re.search(r" @ d(\d{1,12})$", self.test)
        return int(found[1]) if found else 0

    @property
    def shallow_test(self) -> str:
        return self.test.partition(" @ d")[0]


@dataclass
class Run:
    """The measurements of one command."""

    measurements: list[Measurement]
    facts: dict[str, str]
    label: str = ""

    @property
    def time(self) -> str:
        return min((one.time for one in self.measurements if one.time), default="")
