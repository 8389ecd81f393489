"""Compiles, checks and times one slot's candidates on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewave.runtime import dispatch, replay, tuning
from tilewave.runtime.launch import Plan
from tilewave.runtime.tensor_spec import Tensors
from tilewave.runtime.tuning import Fields
from tilewave.target import Target
from tilewave.tools import timing
from tilewave.tools.audit import baseline, kernels
from tilewave.tools.tune.slots import KERNELS, Slot


class DeviceBench:
    def __init__(self, slot: Slot, target: Target, device: torch.device) -> None:
        self._slot = slot
        self._target = target
        self._device = device
        self._trial = slot.case.build(device)

    def usable(self, tiles: Sequence[Fields]) -> list[Fields]:
        builds = []
        for tile in tiles:
            with tuning.trying({self._slot.name: tile}):
                every = kernels.builds([(self._slot.name, self._slot.case)], [self._target], ["triton"])
            builds.append(next(build for build in every if build.launch.name == KERNELS[self._slot.kind]))
        audited = zip(tiles, kernels.inspect_all(builds, None), strict=True)
        return [tile for tile, kernel in audited if not any(baseline.faults(kernel)) and not kernel.spills]

    def microseconds(self, tile: Fields) -> float:
        return timing.microseconds(self._run(tile)[1], self._device)

    def is_right(self, tile: Fields) -> bool:
        return self._trial.error(self._run(tile)[0]) <= self._trial.limit

    def _run(self, tile: Fields) -> tuple[Any, Callable[[], None]]:
        """The result, and a function that launches the same plan again. The op would remember only its first plan."""
        calls = []

        def run(plan: Plan, tensors: Tensors) -> None:
            calls.append(partial(replay.prepare(plan, [], self._target, self._device), tensors))
            calls[0]()

        with tuning.trying({self._slot.name: tile}), dispatch.standing_in(self._target, run):
            return self._trial.run("triton"), calls[0]
