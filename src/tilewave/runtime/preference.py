"""How a model's ops are to run. Its runner sets that once for a step, so no layer has to pass it on."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

from tilewave.runtime.context import setting


class Preference(NamedTuple):
    backend: str | None = None  # of the calls that name none. `hopper` is forced on attention alone
    rounds_activations: bool = False  # to 8 bits, where the `cpu` back end multiplies them by quantized weights


_NONE = Preference()
_current: ContextVar[Preference] = ContextVar("preference", default=_NONE)
preferred = _current.get


def preferring(preference: Preference) -> AbstractContextManager[None]:
    return setting(_current, preference)
