"""Admit: when a batch is formed, and what becomes of those in flight in a drain. `batching` says what goes in one."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from headrace.worker.answering.route import Route
from headrace.worker.batching import Run
from headrace.worker.monitoring.health import Health
from headrace.worker.publishing.publisher import Turn

T = TypeVar("T")

# Beyond those on the executor, this many batches may be waiting for the broker or for a retry.
_WAITING_BATCHES = 6


class Admission:
    def __init__(self, routes: Sequence[Route], health: Health) -> None:
        self._health = health
        self._idle_threads = {route: route.threads for route in routes}
        self._in_flight: dict[Route, set[asyncio.Task[None]]] = {route: set() for route in routes}
        #: The waits that may last long, and that a drain gives up.
        self._long_waits: set[asyncio.Future[Any]] = set()
        self._draining = False
        self._changed = asyncio.Event()

    @property
    def in_flight(self) -> set[asyncio.Task[None]]:
        return set().union(*self._in_flight.values())

    def wake(self) -> None:
        self._changed.set()

    async def batches(self) -> AsyncIterator[tuple[Route, list[Run]]]:
        """One whenever a workload's threads have room, from all that is waiting for it."""
        while True:
            self._changed.clear()
            wait_s = None
            for route, in_flight in self._in_flight.items():
                has_room = self._idle_threads[route] and len(in_flight) < route.threads + _WAITING_BATCHES
                if not has_room or (due := route.backlog.ready_at()) is None:
                    continue
                if (early_s := (due - time.time_ns()) / 1e9) > 0:
                    wait_s = min(wait_s or early_s, early_s)
                else:
                    self._idle_threads[route] -= 1
                    self.wake()
                    yield route, route.backlog.take()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._changed.wait()

    def track(self, route: Route, task: asyncio.Task[None], turns: Sequence[Turn]) -> None:
        def finished(_: object) -> None:
            self._in_flight[route].remove(task)
            for turn in turns:
                turn.end(published=False)
            self._health.resume(task)
            self.wake()

        self._in_flight[route].add(task)
        task.add_done_callback(finished)

    @contextmanager
    def on_a_thread(self, route: Route) -> Iterator[None]:
        """Gives back the thread that a batch was admitted for."""
        try:
            yield
        finally:
            self._idle_threads[route] += 1
            self.wake()

    async def unless_drained(self, work: Coroutine[Any, Any, T]) -> T:
        self._long_waits.add(task := asyncio.create_task(work))
        task.add_done_callback(self._long_waits.discard)
        if self._draining:
            task.cancel()
        return await task

    async def drain(self, timeout_s: float) -> bool:
        """Whether the batches in flight finished. Those that wait for a retry or a child go to the next owner."""
        self._draining = True
        for wait in self._long_waits:
            wait.cancel()
        if (tasks := self.in_flight) and (await asyncio.wait(tasks, timeout=timeout_s))[1]:
            return False
        self._draining = False
        return True
