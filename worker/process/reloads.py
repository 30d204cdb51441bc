"""The thread that looks for new versions of models and tables."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from headrace.pipeline.running.executor import Executor

log = structlog.get_logger(__name__)

_FINISH_S = 3


@contextmanager
def keep_reloading(executor: Executor, interval_s: float) -> Iterator[Callable[[], None]]:
    """Yields a function that makes it look at once."""
    due, done = threading.Event(), threading.Event()

    def watch() -> None:
        while True:
            due.wait(interval_s)
            due.clear()
            if done.is_set():
                return
            try:
                executor.reload()
            except Exception as error:
                log.error("a reload failed", error=repr(error))

    thread = threading.Thread(target=watch, name="reloads", daemon=True)
    thread.start()
    try:
        yield due.set
    finally:
        done.set()
        due.set()
        thread.join(_FINISH_S)
        if thread.is_alive():
            # An engine's build can take minutes, and can't be interrupted.
            log.warning("exiting in the middle of a reload")
            os._exit(bool(sys.exception()))
