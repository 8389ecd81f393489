"""Capturing steps."""

import gc
import weakref

import torch
from support import DEVICE

from tilewave.engine.graphs import Graphs


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    if DEVICE.type != "cuda":
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        monkeypatch.setattr(Graphs, "_record", lambda self, step: step())
    count, held = torch.zeros(1, device=DEVICE), [Graphs(DEVICE)]
    held[0].capture("old", lambda: count.add_(1))
    old, survived = weakref.ref(held[0]), []

    def step():
        cycle = [held.pop()]
        cycle.append(cycle)
        del cycle
        enough_to_collect = [[] for _ in range(2 * gc.get_threshold()[0])]
        count.add_(len(enough_to_collect))
        survived.append(old() is not None)

    Graphs(DEVICE).capture("new", step)
    assert (survived, gc.isenabled()) == ([True], True)
    gc.collect()
    assert old() is None
