"""The thread that notices what has stopped moving: an op, an executor's thread, or the event loop."""

import asyncio
import faulthandler
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NoReturn, Self

import structlog

from headrace.pipeline.running.executor import Executor
from headrace.worker.monitoring.health import Health
from headrace.worker.process.workloads import Workload

log = structlog.get_logger(__name__)

STUCK_S = 10
_TICK_S = 0.1
_BEAT_S = 0.25
_GRACE_S = 5


class Watchdog:
    """An op that hangs ends the process with 1, as nothing else stops a thread. All else fails `/healthz`.

    It counts ticks, and not the clock: a frozen process, or a model that holds the interpreter's lock as it loads,
    stops every thread alike.
    """

    def __init__(self, executor: Executor, workloads: Iterable[Workload], health: Health) -> None:
        self._executor, self._health = executor, health
        self._timeouts_ms = {
            workload.pool(variant): variant.op_timeout_ms for workload in workloads for variant in workload.running
        }
        self._beats: int | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        faulthandler.enable()
        self._wind_up()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    async def keep_beating(self, count_cpu: Callable[[float], None]) -> NoReturn:
        """Shows that the event loop turns, and tells `count_cpu` the seconds that it has used."""
        spent_s = 0.0
        try:
            while True:
                self._beats = (self._beats or 0) + 1
                count_cpu((now_s := time.thread_time()) - spent_s)
                spent_s = now_s
                await asyncio.sleep(_BEAT_S)
        finally:
            self._beats = None

    def _wind_up(self) -> None:
        """Native code that keeps the interpreter's lock stops the watching thread too, but not this timer."""
        faulthandler.dump_traceback_later(max(self._timeouts_ms.values()) / 1000 + _GRACE_S, exit=True)

    def _watch(self) -> None:
        calls: Counter[tuple[str, str, object]] = Counter()
        places: Counter[tuple[str, object]] = Counter()
        while not self._done.wait(_TICK_S):
            calls = Counter({call: calls[call] + 1 for call in self._executor.running()})
            for (pool, node, _), ticks in calls.items():
                if (ticks - 1) * _TICK_S * 1000 >= self._timeouts_ms[pool]:
                    log.error("an op hangs; exiting", node=node, op_timeout_ms=self._timeouts_ms[pool])
                    os._exit(1)
            places = Counter({place: places[place] + 1 for place in self._places()})
            stuck = next((what for (what, _), ticks in places.items() if ticks * _TICK_S > STUCK_S), None)
            if stuck and not self._health.stuck:
                log.error("stuck", what=stuck)
            self._health.stuck = stuck
            self._wind_up()

    def _places(self) -> list[tuple[str, object]]:
        """Each with a value that stays the same while it gets nowhere."""
        if self._beats is None:
            return []
        pools = self._executor.pools.items()
        threads = ((f"a thread of {name}", place) for name, pool in pools for place in pool.between_calls())
        return [("the event loop", self._beats), *threads]
