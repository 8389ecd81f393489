"""Counts the clocks that bank conflicts add to a kernel's accesses to LDS.

An address is a function of the thread's number, plus what is alike in all threads and so causes no conflict. So one
workgroup goes through the listing once, takes no branch, and gets zeros from every load.
"""

from contextlib import suppress

import numpy as np
from numpy import ndarray

from tilewave.target import Target
from tilewave.tools.emulator import accesses, listing, program
from tilewave.tools.emulator.errors import KernelFault, NotEmulatedError
from tilewave.tools.emulator.launcher import first_state
from tilewave.tools.emulator.memory import Memory
from tilewave.tools.emulator.syntax import parse
from tilewave.tools.emulator.waits import Waits
from tilewave.tools.emulator.waves import Waves

_BANKS = 32  # of a word each


def conflicts(assembly: str, target: Target, group_waves: int) -> dict[str, float]:
    """For the text of each load and store, the mean over the waves."""
    state = first_state(assembly, target, group_waves, 0, np.zeros((1, 3), int), Memory(), 0)
    waves, found = Waves(state, np.arange(group_waves), Waits()), {}
    for text in (text for block in listing.blocks(assembly) for text in block.instructions):
        with suppress(NotEmulatedError, KernelFault), np.errstate(all="ignore"):  # which compute no address
            if not (access := accesses.describe(parse(text.partition(" :: ")[0]))):
                program.decoded(text).run(waves)
                continue
            if access.space == "ds":
                addresses = np.broadcast_to(waves.read(access.address[0]), waves.shape)
                active = waves.active | ~waves.active.any()
                extra = [_extra_clocks(*wave, access, target) for wave in zip(addresses, active, strict=True)]
                found[text] = len(access.offsets) * float(np.mean(extra))
            for out in access.data if access.loads else ():
                waves.write_words(out, np.zeros((group_waves, 1, out.count), np.uint32))
    return found


def _extra_clocks(addresses: ndarray, active: ndarray, access: accesses.Access, target: Target) -> int:
    """As many lanes go at once as would fill the banks. Those that want the same word do not conflict."""
    words, lanes = max(access.size // 4, 1), np.arange(len(addresses))
    if access.loads and words > 2 and target.family != "rdna4":  # lanes 0 to 3 go with 20 to 23, and so on
        phases = lanes // 32 * 4 + (lanes // 4 % 4 ^ lanes // 16 % 2)
    else:
        phases = lanes // (_BANKS // (words + (words == 3)))
    extra = 0
    for phase in np.unique(phases[active]):
        wanted = np.unique(addresses[active & (phases == phase), None] // 4 + np.arange(words))
        extra += int(np.bincount(wanted % _BANKS).max()) - 1
    return extra
