"""How a model's ops are to run. Its runner sets that once for a step, so no layer has to pass it on."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from tilewave.runtime.context import setting

# Whether activations may be rounded to 8 bits for quantized weights. With None, only a GPU's one-row kernel does so.
# "auto" adds the kernels that should be faster for it: that for a few rows on AMD, and that for long matmuls on Hopper.
Rounding = bool | Literal["auto"] | None


class Preference(NamedTuple):
    backend: str | None = None  # of the calls that name none. `hopper` is forced on attention alone
    rounds_activations: Rounding = None


_NONE = Preference()
_current: ContextVar[Preference] = ContextVar("preference", default=_NONE)
preferred = _current.get


def preferring(preference: Preference) -> AbstractContextManager[None]:
    return setting(_current, preference)
