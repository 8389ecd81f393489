"""Times a call: on a GPU as a replayed graph after an L2 flush, on a CPU by the clock."""

import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_FLUSH_BYTES = 2**28
_GPU_MILLISECONDS, _CPU_SECONDS = 60, 0.3  # about how long each measurement runs


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def microseconds(call: Callable[[], Any], device: torch.device) -> float:
    """The median time of a call."""
    if device.type != "cuda":
        call()
        times: list[float] = []
        while len(times) < 5 or sum(times) < _CPU_SECONDS:
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
        return 1e6 * statistics.median(times)

    graph, flush = torch.cuda.CUDAGraph(), torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    stream = _capturing_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):  # hipBLASLt makes a handle for each stream, and hangs if that is during a capture
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()

    def milliseconds(repeats: int) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in events:
            flush.zero_()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events)

    return 1e3 * milliseconds(min(max(int(_GPU_MILLISECONDS / milliseconds(5)), 9), 400))
