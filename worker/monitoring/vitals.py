"""Noticing a stuck event loop, a stuck executor thread and a lost GPU, whether or not requests come."""

import asyncio
import threading
import time
from collections import Counter
from typing import NoReturn

import structlog

from headrace.pipeline.executor import Executor
from headrace.worker.monitoring.health import Health

log = structlog.get_logger(__name__)

STUCK_S = 10
_TICK_S = 0.25
_GPU_INTERVAL_S = 1


class Vitals:
    """An op or an engine that hangs is left to the watchdog, which knows how long one may take."""

    def __init__(self, executor: Executor, health: Health) -> None:
        self._executor = executor
        self._health = health
        self._beats = 0

    async def keep_beating(self) -> NoReturn:
        done, cpu, spent_s = threading.Event(), self._health.metrics.loop_cpu.labels(), 0.0
        threading.Thread(target=self._watch, args=(done,), name="vitals", daemon=True).start()
        try:
            while True:
                self._beats += 1
                cpu.inc((now_s := time.thread_time()) - spent_s)
                spent_s = now_s
                await asyncio.sleep(_TICK_S)
        finally:
            done.set()

    async def keep_probing_gpu(self) -> None:
        """Raises `DeviceFault`."""
        metrics = self._health.metrics
        while device := self._executor.backends.device:
            free, total = await asyncio.to_thread(device.memory)
            metrics.gpu_used.labels(str(device.index)).set(total - free)
            metrics.gpu_size.labels(str(device.index)).set(total)
            await asyncio.sleep(_GPU_INTERVAL_S)

    def _watch(self, done: threading.Event) -> None:
        # Ticks, not the clock: loading a model can hold the interpreter's lock, and so stop every thread alike.
        ticks: Counter[tuple[str, object]] = Counter()
        while not done.wait(_TICK_S):
            places: list[tuple[str, object]] = [("the event loop", self._beats)]
            for name, pool in self._executor.pools.items():
                places += ((f"a thread of {name}", place) for place in pool.between_calls())
            ticks = Counter({place: ticks[place] + 1 for place in places})
            stuck = next((what for (what, _), count in ticks.items() if count * _TICK_S > STUCK_S), None)
            if stuck and not self._health.stuck:
                log.error("stuck", what=stuck)
            self._health.stuck = stuck
