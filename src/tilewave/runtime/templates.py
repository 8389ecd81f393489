"""Plans that serve many lengths.

Calls that differ only in their numbers, which are the sizes, the strides and the integer settings, are a family. Once a
number has changed, the family's checks and planning are traced with it as a variable. The result is a template: it
gives the very launches that planning would, for all numbers that lead to the same decisions.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from tilewave.formats.qtensor import QTensor, planes_of
from tilewave.runtime.launch import map_arguments
from tilewave.runtime.tensor_spec import VECTOR_BYTES, Tensors, TensorSpec, describe
from tilewave.runtime.tracing import Trace

if TYPE_CHECKING:
    from tilewave.runtime.replay import Replay

Run = Callable[[Tensors], None]

_TEMPLATES = 64  # of a family


def split(tensors: Tensors, settings: Hashable) -> tuple[Hashable, list[int]]:
    """A call's family, and its numbers in the order in which `describe` reads them."""
    numbers: list[int] = []

    def set_aside(setting: Any) -> Any:
        if type(setting) is not int:
            return setting
        numbers.append(setting)
        return int

    family = [map_arguments(set_aside, settings)]
    for name, tensor in tensors.items():
        for plane in planes_of(tensor).values():
            numbers += plane.shape
            numbers += plane.stride()
            family.append((name, plane.ndim, plane.dtype, plane.device, plane.data_ptr() % VECTOR_BYTES == 0))
        if type(tensor) is QTensor:
            numbers += tensor.shape
            family.append(tensor.format)
    return tuple(family), numbers


class Family:
    def __init__(self, numbers: Sequence[int]) -> None:
        self._first = numbers
        self._varies = [False] * len(numbers)
        # The last one used comes first. Threads share the list, so it is replaced and never changed.
        self._templates: list[tuple[Callable[[Sequence[int]], Any], Replay]] = []

    def find(self, numbers: Sequence[int]) -> Run | None:
        templates = self._templates
        for place, (evaluate, replay) in enumerate(templates):
            if (sizes := evaluate(numbers)) is not None:
                if place:
                    self._templates = [templates[place], *templates[:place], *templates[place + 1 :]]
                return replay.with_sizes(sizes)
        return None

    def learn(
        self,
        numbers: Sequence[int],
        tensors: Tensors,
        settings: Hashable,
        plan: Callable[[dict[str, TensorSpec], Any], "Replay"],
    ) -> None:
        """Add a template for a call that none served. `plan` checks and plans it, from specs and settings."""
        varies = [was or now != first for was, now, first in zip(self._varies, numbers, self._first, strict=True)]
        if not any(varies):
            return
        trace = Trace()
        sizes = iter([trace.given(index, value, varies[index]) for index, value in enumerate(numbers)])
        settings = map_arguments(lambda setting: next(sizes) if type(setting) is int else setting, settings)
        specs = {name: describe(name, t, lambda sized: tuple(islice(sizes, len(sized)))) for name, t in tensors.items()}
        replay = plan(specs, settings)
        self._varies = varies
        self._templates = [(trace.function(replay.sizes), replay), *self._templates[: _TEMPLATES - 1]]
