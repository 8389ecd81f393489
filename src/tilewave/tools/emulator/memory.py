"""The memory that kernels address: the tensors, and each workgroup's LDS."""

from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from tilewave.tools.emulator.errors import KernelFault

_SPACING = 40  # bits of address between regions
_NOBODY, _SEVERAL = 255, 254  # in place of a wave's number


def runs(array: ndarray, size: int) -> ndarray:
    """A view whose row i is the `size` bytes from i."""
    return np.ndarray((max(len(array) - size + 1, 0), size), np.uint8, array, strides=(1, 1))


class Memory:
    """Each region lies far from the others, and across a 4 GiB boundary, so that a lost carry shows."""

    def __init__(self) -> None:
        self._regions: dict[int, tuple[int, ndarray]] = {}

    def add(self, contents: ndarray) -> int:
        """Returns the address of those bytes."""
        number = len(self._regions) + 1
        start = (number << _SPACING) + 2**39 - len(contents) // 512 * 256
        self._regions[number] = start, contents
        return start

    def load(self, addresses: ndarray, size: int) -> ndarray:
        data = np.empty((len(addresses), size), np.uint8)
        for chosen, region, offsets in self._locate(addresses, size):
            data[chosen] = region[offsets]
        return data

    def store(self, addresses: ndarray, data: ndarray) -> None:
        for chosen, region, offsets in self._locate(addresses, data.shape[1]):
            region[offsets] = data[chosen]

    def _locate(self, addresses: ndarray, size: int) -> Iterator[tuple[ndarray | slice, ndarray, ndarray]]:
        if not len(addresses):
            return
        numbers = addresses >> _SPACING
        in_one = numbers.min() == numbers.max()
        for number in numbers[:1] if in_one else np.unique(numbers):
            chosen = slice(None) if in_one else numbers == number
            start, contents = self._regions.get(int(number), (0, np.empty(0, np.uint8)))
            offsets = addresses[chosen].view(np.int64) - start
            for offset in (offsets.min(), offsets.max()):
                if not 0 <= offset <= len(contents) - size:
                    raise KernelFault(f"an access of {size} bytes at {offset} in a tensor of {len(contents)}")
            yield chosen, runs(contents, size), offsets


class Lds:
    """Each byte remembers which wave has written it since the last barrier, and which has read it.

    An access gives the byte offset of each lane that takes part, with that lane's workgroup and its wave within it.
    """

    def __init__(self, groups: int, size: int) -> None:
        self._size = size
        self._bytes, self._writers, self._readers = np.full((3, groups * size), _NOBODY, np.uint8)

    def pass_barrier(self) -> None:
        self._writers.fill(_NOBODY)
        self._readers.fill(_NOBODY)

    def load(self, offsets: ndarray, groups: ndarray, waves: ndarray, size: int) -> ndarray:
        places, accessor = self._places(offsets, groups, size), waves[:, None]
        if _by_another(runs(self._writers, size)[places], accessor).any():
            raise KernelFault("a race in LDS: a wave reads what another wrote, with no barrier between")
        _mark(runs(self._readers, size), places, accessor)
        return runs(self._bytes, size)[places]

    def store(self, offsets: ndarray, groups: ndarray, waves: ndarray, data: ndarray) -> None:
        """Waves that hold copies of a value may all write it. Within a wave, the last lane wins."""
        size = data.shape[1]
        places, accessor = self._places(offsets, groups, size), waves[:, None]
        contents, writers, readers = (runs(array, size) for array in (self._bytes, self._writers, self._readers))
        taken = _by_another(writers[places], accessor) | _by_another(readers[places], accessor)
        if (taken & (contents[places] != data)).any():
            raise KernelFault("a race in LDS: a wave changes what another wrote or read, with no barrier between")
        contents[places], writers[places] = data, accessor
        if ((contents[places] != data) & (writers[places] != accessor)).any():
            raise KernelFault("a race in LDS: two waves write different values to one place")

    def _places(self, offsets: ndarray, groups: ndarray, size: int) -> ndarray:
        if len(offsets) and int(offsets.max()) + size > self._size:
            raise KernelFault(f"an access of {size} bytes at {offsets.max()} in an LDS of {self._size}")
        if (offsets & (min(size, 4) - 1)).any():
            raise KernelFault("a misaligned access to LDS")
        return groups * self._size + offsets


def _by_another(marks: ndarray, accessor: ndarray) -> ndarray:
    return (marks != accessor) & (marks != _NOBODY)


def _mark(marks: ndarray, places: ndarray, accessor: ndarray) -> None:
    marks[places] = np.where(_by_another(marks[places], accessor), _SEVERAL, accessor)
    if (lost := marks[places] != accessor).any():  # to another wave in the same instruction
        again = lost.any(1)
        marks[places[again]] = np.where(lost[again], _SEVERAL, accessor[again])
