"""Runs the waves of some workgroups to their end."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from tilewave.tools.emulator.errors import KernelFault, NotEmulatedError
from tilewave.tools.emulator.program import Program, Run
from tilewave.tools.emulator.waits import TOUCHES_LDS, Waits
from tilewave.tools.emulator.waves import State, Waves

_MOST_RUNS = 10**6

Places = defaultdict[tuple[int, Waits], list[ndarray]]  # the waves at each run, with the same loads under way


def execute(program: Program, state: State) -> None:
    """The waves that are furthest behind go first, so those that a branch has parted meet again."""
    ready: Places = defaultdict(list, {(0, Waits()): [np.arange(len(state.conditions))]})
    at_barrier: Places = defaultdict(list)
    for _ in range(_MOST_RUNS):
        if not ready:
            if not at_barrier:
                return
            ready, at_barrier = at_barrier, ready
            state.lds.pass_barrier()
        index, waits = min(ready)
        waves, run = Waves(state, np.sort(np.concatenate(ready.pop((index, waits)))), waits), program.runs[index]
        _step_through(run, waves)
        if run.ending == "barrier":
            if waves.pending & TOUCHES_LDS:
                raise KernelFault("a wave reaches a barrier with an access to LDS under way")
            at_barrier[index + 1, waves.waits].append(waves.numbers)
        elif run.ending != "endpgm":
            for taken, numbers in _branches(run.ending, waves):
                ready[program.labels[run.label] if taken else index + 1, waves.waits].append(numbers)
    raise KernelFault(f"it has not ended after {_MOST_RUNS} branches")


def _step_through(run: Run, waves: Waves) -> None:
    for step in run.steps:
        try:
            overwrites = step.loads & waves.pending and step.loads & waves.waits.pending(but=step.counter)
            if overwrites or step.uses & waves.pending:
                raise KernelFault("a register is used before the wait for its load")
            step.run(waves)
        except (KernelFault, NotEmulatedError) as error:
            raise type(error)(f"{error}, at `{step.text}`") from None


def _branches(ending: str, waves: Waves) -> Iterator[tuple[bool, ndarray]]:
    test = ending.partition("_")[2]
    if not test:
        yield bool(ending), waves.numbers
        return
    if test in ("scc0", "scc1"):
        taken = waves.condition[:, 0] == (test == "scc1")
    elif test in ("vccz", "vccnz", "execz", "execnz"):
        taken = waves.read_mask(waves.vcc if test.startswith("vcc") else waves.exec).any(1) == test.endswith("nz")
    else:
        raise NotEmulatedError(f"the emulator does not know `s_c{ending}`")
    for way in (True, False):
        if len(numbers := waves.numbers[taken == way]):
            yield way, numbers
