"""Captured steps, so that the host launches one graph in place of hundreds of kernels."""

import threading
from collections.abc import Callable, Hashable

import torch

_MOST_GRAPHS = 512
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


class Graphs:
    """They run one at a time and keep no result of their own, so all share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._thread: threading.Thread | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()

    def capture(self, key: Hashable, step: Callable[[], object]) -> None:
        if len(self._graphs) >= _MOST_GRAPHS:
            self.clear()
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if self._thread is not threading.current_thread():
                # Each thread and stream has a handle and a workspace, which cannot be made during a capture.
                square = torch.ones(16, 16, dtype=torch.float16, device=self._device)
                torch.mm(square, square)
                self._thread = threading.current_thread()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._graphs[key] = graph

    def clear(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()
