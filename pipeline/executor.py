"""Threads that run batches, so that several are in flight at once."""

import logging
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Self

from headrace.pipeline.engines.backends import BackendChoice, Backends
from headrace.pipeline.lane import Lane, Outcome
from headrace.pipeline.plan import compile_plans
from headrace.pipeline.plugins import describe
from headrace.pipeline.resources import Resources
from headrace.schemas.columns import Columns
from headrace.schemas.service import Service

log = logging.getLogger(__name__)

_THREADS_ON_CPU = 2
_THREADS_ON_GPU = 4


class Executor:
    """Ready once constructed: plans are compiled, engines warm and every thread's ops set up."""

    def __init__(self, service: Service, workflows: Iterable[str], backend: BackendChoice = "auto") -> None:
        self._jobs: queue.SimpleQueue[tuple[str, Columns, int, Future[Outcome]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False
        with ExitStack() as stack:
            self.backends = stack.enter_context(Backends(service, backend))
            self._resources = Resources(service, self.backends)
            self.plans = compile_plans(workflows, self._resources)
            chains = [chain for plan in self.plans.values() for chain in plan.chains]
            on_gpu = any(chain.backend == "tensorrt" for chain in chains)
            self.threads = service.file.worker.threads or (_THREADS_ON_GPU if on_gpu else _THREADS_ON_CPU)
            self.programs = self.backends.prepare(chains, self.threads)
            stack.callback(self._stop)
            # One at a time, because warming up allocates and captures graphs.
            for index in range(self.threads):
                ready: Future[None] = Future()
                # As daemons, so that an op that never returns can't keep the process from exiting.
                thread = threading.Thread(target=self._serve, args=(ready,), name=f"lane-{index}", daemon=True)
                thread.start()
                self._threads.append(thread)
                ready.result()
            self._stack = stack.pop_all()

    def submit(self, workflow: str, columns: Columns, rows: int) -> Future[Outcome]:
        if self._closed:
            raise RuntimeError("the pipeline is closed")
        future: Future[Outcome] = Future()
        self._jobs.put((workflow, columns, rows, future))
        return future

    def close(self) -> None:
        self._closed = True
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, ready: Future[None]) -> None:
        try:
            with ExitStack() as stack:
                lanes = {name: Lane(plan, self.programs, self._resources, stack) for name, plan in self.plans.items()}
                ready.set_result(None)
                while job := self._jobs.get():
                    _run(lanes[job[0]], *job[1:])
                    del job
        except BaseException as error:
            if ready.done():
                log.error("teardown failed", extra={"error": describe(error)})
            else:
                ready.set_exception(error)


def _run(lane: Lane, columns: Columns, rows: int, future: Future[Outcome]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(lane.run(columns, rows))
        except BaseException as error:
            future.set_exception(error)
