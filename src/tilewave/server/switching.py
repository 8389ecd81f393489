"""Serves the models on this machine: each is loaded when a request names it, and unloaded when another needs room."""

import asyncio
import gc
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tilewave.engine.kv_cache.block_files import private_folder
from tilewave.engine.native_runner import NativeRunner
from tilewave.loading import catalog, estimates, load_with
from tilewave.loading.catalog import LocalModel
from tilewave.loading.estimates import Demand
from tilewave.loading.options import LoadOptions
from tilewave.runtime import memory
from tilewave.server.errors import HttpError, bad
from tilewave.server.served import Defaults, Served

T = TypeVar("T")

_log = logging.getLogger("tilewave.requests")


@dataclass(eq=False)
class _Slot:
    model: LocalModel
    loading: "asyncio.Task[None]" = field(init=False)
    served: Served | None = None
    demand: Demand = field(default_factory=lambda: Demand(0))
    users: int = 0  # requests that wait for it, or are being answered
    is_unused: asyncio.Event = field(default_factory=asyncio.Event)


class LocalModels:
    """One model is loaded or unloaded at a time, in the order of the requests. The others go on answering."""

    may_see = True

    def __init__(self, folder: Path | None, options: LoadOptions, defaults: Defaults, most: int) -> None:
        self._folder, self._options, self._defaults, self._most = folder, options, defaults, most
        self._device = options.chosen_device()
        if options.cache_dir:
            private_folder(options.cache_dir)  # so that one which cannot be made is refused at the start
        self._slots: OrderedDict[str, _Slot] = OrderedDict()  # the least recently used first
        self._leaving: _Slot | None = None  # whose last replies are under way
        self._switching = asyncio.Lock()
        self._capacity = 0  # the bytes that were free when no model was loaded
        self._worker: threading.Thread | None = None

    @property
    def loaded(self) -> list[Served]:
        return [slot.served for slot in (self._leaving, *self._slots.values()) if slot and slot.served]

    async def names(self) -> list[str]:
        return list(await asyncio.to_thread(catalog.scan, self._folder))

    @asynccontextmanager
    async def using(self, name: object) -> AsyncIterator[Served]:
        if not isinstance(name, str) or not name:
            raise bad("model", "it must name one of the models that /v1/models lists")
        slot = self._slots.get(name) or self._slot_of(await self._named(name))
        self._slots.move_to_end(name)
        slot.users += 1
        slot.is_unused.clear()
        try:
            await asyncio.shield(slot.loading)
            await self._leave_room_for_a_chat(slot)
            assert slot.served
            yield slot.served
        finally:
            slot.users -= 1
            if not slot.users:
                slot.is_unused.set()

    def close(self) -> None:
        for served in self.loaded:
            served.close()
        if self._worker and self._worker.is_alive():  # a load cannot be stopped, and Python cannot end under it
            os._exit(0)

    async def _named(self, name: str) -> LocalModel:
        known = await asyncio.to_thread(catalog.scan, self._folder)
        if name not in known:
            near = catalog.nearest(name, list(known))
            advice = f"did you mean {near}?" if near else "/v1/models lists those that are"
            message = f"no model named {name!r:.100} is on this machine; {advice}"
            raise HttpError(404, message, param="model", code="model_not_found")
        return known[name]

    def _slot_of(self, model: LocalModel) -> _Slot:
        if model.name not in self._slots:
            slot = self._slots[model.name] = _Slot(model)
            slot.loading = asyncio.create_task(self._load(slot))
            slot.loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # its clients may be gone
        return self._slots[model.name]

    async def _load(self, slot: _Slot) -> None:
        options = self._options
        try:
            async with self._switching:
                slot.demand = await self._in_thread(lambda: estimates.demand(slot.model.open(options.mmap), options))
                while slot.users and (others := self._residents) and not self._fits_beside(slot.demand, others):
                    await self._unload(others[0])
                if not self._residents:
                    self._capacity = memory.available(self._device) or 0
                if slot.users:
                    slot.served = await self._in_thread(lambda: self._start(slot.model))
        finally:
            if slot.served is None:
                del self._slots[slot.model.name]

    @property
    def _residents(self) -> list[_Slot]:
        return [slot for slot in self._slots.values() if slot.served]

    def _fits_beside(self, demand: Demand, others: list[_Slot]) -> bool:
        """What is free now is not enough to go by: the others' KV caches may grow, and mapped weights count as free."""
        unclaimed = self._capacity - sum(other.demand.total for other in others)
        return len(others) < self._most and demand.total <= min(unclaimed, memory.available(self._device) or 0)

    async def _leave_room_for_a_chat(self, slot: _Slot) -> None:
        """Idle models may have grown since this one was loaded."""

        def in_the_way() -> list[_Slot]:
            idle = [other for other in self._residents if not other.users]
            runner = slot.served and slot.served.engine.runner
            if not idle or not isinstance(runner, NativeRunner):
                return []
            return idle if (memory.available(self._device) or 0) < slot.demand.cache - runner.caches.nbytes else []

        async def unload_those() -> None:
            if len(self._residents) == len(self._slots):  # a load that holds the lock may be waiting for this request
                async with self._switching:
                    while others := in_the_way():
                        await self._unload(others[0])

        if in_the_way():
            await asyncio.shield(unload_those())

    async def _unload(self, slot: _Slot) -> None:
        """A later request for it waits its turn to load it again."""
        self._leaving = self._slots.pop(slot.model.name)
        await slot.is_unused.wait()
        leaving, slot.served, self._leaving = [slot.served], None, None

        def stop() -> None:
            if served := leaving.pop():
                served.close()
            del served
            gc.collect()
            memory.release_unused(self._device)

        await self._in_thread(stop)
        _log.info("Unloaded %s", slot.model.name)

    def _start(self, model: LocalModel) -> Served:
        _log.info("Loading %s", model.name)
        started, loaded = time.perf_counter(), load_with(model, self._options)
        served = Served(model.name, loaded, self._defaults)
        try:
            facts = filter(None, [served.summary, loaded.placement])
        except BaseException:  # its tokenizer cannot be read
            served.close()
            raise
        _log.info("Loaded %s in %.1f s | %s", model.name, time.perf_counter() - started, " | ".join(facts))
        return served

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """A thread of its own, whose team of OpenMP threads ends with it."""
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        self._worker = threading.Thread(target=run, name="tilewave-loading", daemon=True)
        self._worker.start()
        return await asyncio.wrap_future(result)
