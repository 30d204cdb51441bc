"""Ending a process in which an op hangs. A thread can't be stopped any other way."""

import faulthandler
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import structlog

from headrace.pipeline.executor import Executor

log = structlog.get_logger(__name__)

_TICK_MS = 100
_GRACE_S = 5


@contextmanager
def watch_for_hangs(executor: Executor, timeouts_ms: Mapping[str, int]) -> Iterator[None]:
    """Takes each pool's `op_timeout_ms`. The process exits with 1, and notes no offsets, so it counts as a death."""
    done = threading.Event()

    def wind_up() -> None:
        """Native code that keeps the interpreter's lock stops the watching thread too, but not this timer."""
        faulthandler.dump_traceback_later(max(timeouts_ms.values()) / 1000 + _GRACE_S, exit=True)

    def watch() -> None:
        # Ticks, not the clock: time for which the process was frozen is no op's fault.
        ticks: Counter[tuple[str, str, object]] = Counter()
        while not done.wait(_TICK_MS / 1000):
            ticks = Counter({call: ticks[call] + 1 for call in executor.running()})
            for (pool, node, _), count in ticks.items():
                if (count - 1) * _TICK_MS >= timeouts_ms[pool]:
                    log.error("an op hangs; exiting", node=node, op_timeout_ms=timeouts_ms[pool])
                    os._exit(1)
            wind_up()

    faulthandler.enable()
    wind_up()
    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        faulthandler.cancel_dump_traceback_later()
