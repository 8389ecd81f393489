"""CUDA graphs of steps, so that the host launches one graph in place of hundreds of kernels."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import torch

from tilewave.runtime.context import setting
from tilewave.runtime.crossing import cutter

Replay = Callable[[], None]

_MOST_GRAPHS = 256
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


class Graphs:
    """They run one at a time and keep no result of their own, so all share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: OrderedDict[Hashable, list[list[Replay]]] = OrderedDict()  # the least recently used first
        self._pool = torch.cuda.graph_pool_handle()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def __len__(self) -> int:
        return len(self._graphs)

    def replay(self, key: Hashable, part: int = 0) -> None:
        for replay in self._graphs[key][part]:
            replay()
        self._graphs.move_to_end(key)

    def capture(self, key: Hashable, *parts: Callable[[], object]) -> None:
        """A later part may read an earlier one's tensors, if no other key is replayed between them."""
        graphs = []
        try:
            for part in parts:
                captured: Future[list[Replay]] = Future()
                with _capturing:
                    _capturing_thread().put((captured, partial(self._record, part)))
                    graphs.append(captured.result())
        except BaseException:
            if not self._graphs:  # a pool cannot be used again once its last graph is gone
                self._pool = torch.cuda.graph_pool_handle()
            raise
        self._graphs[key] = graphs
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)

    def clear(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()

    def _record(self, step: Callable[[], object]) -> list[Replay]:
        with torch.inference_mode():
            return _Segments(self._pool).record(step, self._device)


class _Segments:
    """A CUDA graph for each device that a step visits, with the copies and calls between them."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._replays: list[Replay] = []
        self._capture = ExitStack()

    def record(self, step: Callable[[], object], device: torch.device) -> list[Replay]:
        with setting(cutter, self._cut), self._capture:
            self._begin(device)
            step()
            if len(self._replays) > 1:
                self._end()
        return self._replays

    def _begin(self, device: torch.device) -> None:
        graph, self._device = torch.cuda.CUDAGraph(), device
        self._capture.enter_context(torch.cuda.device(device))
        self._capture.enter_context(torch.cuda.stream(_stream(device)))
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._capture.callback(graph.capture_end)
        self._replays.append(graph.replay)

    def _cut(self, between: Replay, device: torch.device) -> None:
        self._end()
        self._replays.append(between)
        self._begin(device)

    def _end(self) -> None:
        torch.zeros(1, device=self._device)  # PyTorch warns of a graph with no kernel
        self._capture.close()


_Capture = tuple[Future[list[Replay]], Callable[[], list[Replay]]]


@cache
def _capturing_thread() -> SimpleQueue[_Capture]:
    """cuBLAS keeps a workspace of 32 MB for each thread and stream that has used it, so one thread captures for all.

    An executor would not do: it refuses work once the main thread has ended, while others may still generate.
    """
    waiting: SimpleQueue[_Capture] = SimpleQueue()

    def capture_one() -> None:
        captured, record = waiting.get()
        try:
            with _collector_paused():
                graph = record()
            captured.set_result(graph)
        except BaseException as error:
            captured.set_exception(error)

    def serve() -> None:
        while True:
            capture_one()  # whose locals would otherwise keep a model alive until the next capture

    threading.Thread(target=serve, name="tilewave-capture", daemon=True).start()
    return waiting


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It could free a dropped model's graphs on the capturing thread, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The stream that captures. Its handle and workspace are made now, since they cannot be during a capture."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(16, 16, dtype=torch.float16, device=device)
        torch.mm(square, square)
    return stream
