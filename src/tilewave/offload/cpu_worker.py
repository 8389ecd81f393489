"""Has the CPU compute a module in the middle of a GPU's step, inside a CUDA graph and with no Python between them."""

import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave.engine.cpu_graphs import Pool, compiled
from tilewave.runtime.cpu.isa import Isa
from tilewave.runtime.cpu.serving import DONE, END_OF_STEP, Server
from tilewave.runtime.pinned import Word, pinned
from tilewave.runtime.preference import Preference, preferring


class _Job(NamedTuple):
    number: int
    inputs: Tensor  # both as the GPU sees them
    output: Tensor


class CpuWorker:
    """It takes one job at a time, through one block of pinned memory."""

    def __init__(self, mailbox_bytes: int, device: torch.device, isa: Isa, *, rounds: bool) -> None:
        """`mailbox_bytes` bounds a job's inputs, and also its output."""
        self._half = mailbox_bytes + -mailbox_bytes % 256
        self._mailbox, self._word = pinned(2 * self._half, device), Word(device)
        self._preference = Preference("cpu", rounds)
        self._pool, self._jobs = Pool(), dict[Hashable, _Job]()
        self._server = Server(self._word.address, isa)
        weakref.finalize(self, _close, self._server, device, (self._word, self._mailbox, self._pool)).atexit = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """Jobs are done only if they are queued in this block, or a CUDA graph that holds them is."""
        spare_core = len(os.sched_getaffinity(0)) - 1  # for the thread that waits for the GPU
        self._server.begin_step(max(min(torch.get_num_threads(), spare_core), 1))
        try:
            yield
        finally:
            self._word.wait_for(DONE)  # of a job whose caller has failed
            self._word.write(END_OF_STEP)
            self._word.wait_for(DONE)

    def start(self, key: Hashable, compute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
        """Queue `compute(*inputs)`. Inputs of wider types come first, and `key` stands for the function.

        It returns a function that makes the stream wait and gives the result, which must be read before the next job.
        """
        key = key, *(tensor.shape for tensor in inputs)
        if key not in self._jobs:
            self._jobs[key] = self._job(compute, inputs)
        job = self._jobs[key]
        torch.cat([tensor.contiguous().view(-1).view(torch.int16) for tensor in inputs], out=job.inputs)
        self._word.write(job.number)

        def result() -> Tensor:
            self._word.wait_for(DONE)
            return job.output

        return result

    def _job(self, compute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Job:
        on_host, on_device = self._mailbox
        sizes = [tensor.nbytes for tensor in inputs]
        parts = zip(on_host[: sum(sizes)].split(sizes), inputs, strict=True)
        given, outputs = [part.view(like.dtype).view(like.shape) for part, like in parts], list[Tensor]()

        def answer() -> None:
            out = compute(*given)
            outputs.extend(view[self._half :][: out.nbytes].view(out.dtype).view(out.shape) for view in self._mailbox)
            outputs[0].copy_(out)

        with preferring(self._preference):
            number = self._server.add(compiled(answer, self._pool))
        return _Job(number, on_device[: sum(sizes)].view(torch.int16), outputs[1])


def _close(server: Server, device: torch.device, memory: object) -> None:
    """The server's `memory` lives until it has ended."""
    if device.type == "cuda":
        torch.cuda.default_stream(device).synchronize()
    server.close()
