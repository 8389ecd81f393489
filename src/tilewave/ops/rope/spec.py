"""`Rope`: what a rotary embedding does, as a frequency and a position axis for each pair of channels."""

import math
from ast import literal_eval
from collections.abc import Sequence
from dataclasses import KW_ONLY, astuple, dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

from torch.compiler import is_dynamo_compiling

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.ops.rope.config import fields_from_config
from tilewave.runtime.arguments import integer, number, positive

MODES = {"normal": 0, "neox": 2, "mrope": 8, "vision": 24, "imrope": 40}  # with ggml's numbers
MAX_DIMS = 1024
_REALS = ("base", "freq_scale", "ext_factor", "attn_factor", "beta_fast", "beta_slow")


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding. The fields mean what ggml's do; docs/api.md has the formula."""

    dims: int
    _: KW_ONLY
    mode: str = "neox"
    base: float = 10000.0
    freq_scale: float = 1.0
    ext_factor: float = 0.0
    attn_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    original_context: int = 0
    round_ramp: bool = True
    freq_factors: Sequence[float] | None = None
    sections: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mode, str) or self.mode not in MODES:
            raise InvalidValueError(f"mode is {self.mode!r}; it must be one of {', '.join(MODES)}")
        if integer("dims", self.dims, least=1, most=MAX_DIMS) % 2 and self.mode != "vision":
            raise InvalidValueError(f"dims is {self.dims}; it must be even")
        for name in ("base", "freq_scale", "attn_factor", "beta_fast", "beta_slow"):
            positive(name, getattr(self, name))
        integer("original_context", self.original_context, least=0)
        if number("ext_factor", self.ext_factor) and self.base == 1:
            raise InvalidValueError("base is 1; YaRN (an ext_factor other than 0) needs another base")
        if self.freq_factors is not None:
            factors = tuple(positive("freq_factors", factor) for factor in _listed("freq_factors", self.freq_factors))
            if len(factors) != self._pairs:
                raise InvalidValueError(
                    f"freq_factors has {len(factors)} entries; it must have {self._pairs}, one a pair"
                )
            object.__setattr__(self, "freq_factors", factors)
        if (self.sections is None) != (self.mode in ("normal", "neox")):
            raise InvalidValueError(
                f"sections is {self.sections} in mode {self.mode!r}; mrope, imrope and vision need it, no others"
            )
        if self.sections is not None:
            sections = [integer("sections", size, least=0) for size in _listed("sections", self.sections)]
            if len(sections) > 4 or not sum(sections):
                raise InvalidValueError(f"sections is {sections}; it must be up to four counts of pairs, not all 0")
            object.__setattr__(self, "sections", (*sections, 0, 0, 0)[:4])
        object.__setattr__(self, "_text", _written(self))

    @classmethod
    def from_config(cls, config: Any, *, seq_len: int | None = None, layer_type: str | None = None) -> Self:
        """The embedding that transformers computes for a config, or for the dict in its config.json.

        `seq_len` decides dynamic and longrope scaling. `layer_type` picks one embedding where a model has several.
        """
        return cls(**fields_from_config(config, seq_len, layer_type))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Numbers only: a string's hash differs between processes, and this value travels in a pickle.
        return hash(tuple(MODES.get(value, value) or 0 for value in astuple(self)))

    @property
    def _pairs(self) -> int:
        return self.dims if self.mode == "vision" else self.dims // 2


def _listed(name: str, values: Any) -> Sequence[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence):
        raise InvalidTypeError(f"{name} is {values!r}; it must be a list or a tensor of numbers")
    return values


def _written(spec: Rope) -> str:
    """The fields as a Python literal."""
    numbers = {name: float(getattr(spec, name)) for name in _REALS}
    numbers |= {"dims": int(spec.dims), "original_context": int(spec.original_context)}
    if is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        numbers = {name: guard_scalar(value) for name, value in numbers.items()}
    others = {"round_ramp": bool(spec.round_ramp), "freq_factors": spec.freq_factors, "sections": spec.sections}
    fields = "".join([f"'{name}': {value}, " for name, value in (numbers | others).items()])
    return "{" + fields + f"'mode': '{spec.mode}'" + "}"


def as_text(spec: Rope) -> str:
    """One constant for `torch.compile`, which would make a symbol of each number."""
    return spec._text  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def from_text(text: str) -> Rope:
    return Rope(**literal_eval(text))


def pair_count(spec: Rope) -> int:
    return spec._pairs


def gain(spec: Rope) -> float:
    return spec.attn_factor * (1 - 0.1 * math.log(spec.freq_scale) if spec.ext_factor else 1)


def frequency(spec: Rope, pair: int) -> float:
    """Radians for each position."""
    step = _place(spec, pair)[1] if spec.mode == "vision" else pair
    factor = 1.0 if spec.freq_factors is None else spec.freq_factors[pair]
    unscaled = _unscaled_share(spec, pair)
    return spec.base ** (-2 * step / spec.dims) / factor * (spec.freq_scale * (1 - unscaled) + unscaled)


def axis(spec: Rope, pair: int) -> int:
    """The row of `positions` that turns a pair."""
    if spec.sections is None:
        return 0
    if spec.mode == "imrope":
        slot = pair % sum(spec.sections)
        return slot % 3 if slot < 3 * spec.sections[slot % 3] else 3
    return _place(spec, pair)[0]


def _place(spec: Rope, pair: int) -> tuple[int, int]:
    """A pair's section, and its place in that section."""
    sections = spec.sections or ()
    section, slot = 0, pair % sum(sections)
    while slot >= sections[section]:
        section, slot = section + 1, slot - sections[section]
    return section, slot


def _unscaled_share(spec: Rope, pair: int) -> float:
    """YaRN leaves the pairs that turn often within the original context as they were, and ramps down to the rest."""
    if not spec.ext_factor:
        return 0.0
    if not spec.original_context:
        return spec.ext_factor if pair == 0 else 0.0
    low, high = (
        spec.dims * math.log(spec.original_context / (2 * math.pi * turns)) / (2 * math.log(spec.base))
        for turns in (spec.beta_fast, spec.beta_slow)
    )
    if spec.round_ramp:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, spec.dims - 1)
    return spec.ext_factor * (1 - min(max((pair - low) / max(high - low, 0.001), 0), 1))
