"""The threads that run one variant's plans."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias

from headrace.pipeline.op_metrics import NodeMetrics, OpMetrics
from headrace.pipeline.planning.nodes import Node
from headrace.pipeline.planning.plan import Plan, Task, Unit
from headrace.pipeline.planning.plugins import describe
from headrace.pipeline.running.attempts import Attempts, ControlRowsByUnit
from headrace.pipeline.running.control_rows import ControlRows
from headrace.pipeline.running.job import Job, Ready
from headrace.pipeline.running.outcome import Callers, Outcome
from headrace.pipeline.running.steps import VersionedStep
from headrace.pipeline.versions.resources import Resources
from headrace.pipeline.versions.snapshot import Snapshot, Snapshots
from headrace.schemas.columns import Columns

log = logging.getLogger(__name__)

# Batches that may be waiting on async ops, while the usual number still run on the engines.
_AWAITING_BATCHES = 6

_Strand: TypeAlias = int | Node


class _Errand:
    """It goes round a strand's queue until each of the threads has done it."""

    def __init__(self, do: Callable[[VersionedStep, Unit], None], units: Sequence[Unit], threads: int) -> None:
        self.done: Future[None] = Future()
        self._do, self._units, self._threads = do, units, threads
        self._visited: set[int] = set()

    def visit(self, steps: Mapping[Unit | None, Attempts], line: "queue.SimpleQueue[Any]") -> None:
        try:
            for unit in self._units if threading.get_ident() not in self._visited else ():
                self._do(steps[unit].step, unit)
        except Exception as error:
            self.done.set_exception(error)
            return
        self._visited.add(threading.get_ident())
        if len(self._visited) == self._threads:
            self.done.set_result(None)
        else:
            line.put(self)
            # Or this thread would take it straight back.
            time.sleep(0.001)


class Pool:
    """Each strand has threads of its own, and each of them its own instance of the strand's ops.

    A workflow with no branches has one strand, so a batch stays on one thread from start to end.
    """

    def __init__(self, name: str, tasks: Iterable[Task], threads: int, control_rows: bool, metrics: OpMetrics) -> None:
        self._name = name
        self._metrics_of = partial(NodeMetrics, metrics, name)
        self._units: defaultdict[_Strand, list[Unit]] = defaultdict(list)
        for task in tasks:
            if task.unit:
                self._units[task.strand].append(task.unit)
        #: How many batches it takes to keep it busy.
        self.depth = threads + _AWAITING_BATCHES * any(isinstance(strand, Node) for strand in self._units)
        self._counts = {strand: self.depth if isinstance(strand, Node) else threads for strand in self._units}
        self._queues: dict[_Strand, queue.SimpleQueue[Ready | _Errand | None]] = {
            one: queue.SimpleQueue() for one in self._units
        }
        self._control_rows: ControlRowsByUnit | None = {} if control_rows else None
        self._threads: list[threading.Thread] = []
        self._steps: list[Attempts] = []
        #: By thread, the step that it has a task for, and the count of that step's calls as it began.
        self._busy: dict[int, tuple[Attempts, int]] = {}
        self._open: set[Future[Outcome]] = set()

    def start(self, resources: Resources) -> None:
        # One at a time, because warming up allocates and captures graphs.
        for strand, count in self._counts.items():
            for _ in range(count):
                ready: Future[None] = Future()
                arguments = (strand, resources, ready)
                # As daemons, so that an op that never returns can't keep the process from exiting.
                self._threads.append(threading.Thread(target=self._serve, args=arguments, name=self._name, daemon=True))
                self._threads[-1].start()
                ready.result()

    def submit(self, plan: Plan, snapshot: Snapshot, columns: Columns, rows: int, callers: Callers) -> Future[Outcome]:
        job = Job(plan, snapshot, columns, rows, callers)
        snapshot.use(1)
        job.future.add_done_callback(lambda _: snapshot.use(-1))
        self._open.add(job.future)
        job.future.add_done_callback(self._open.discard)
        for ready in job.start():
            self._queues[ready.task.strand].put(ready)
        return job.future

    def open_versions(self, new: Snapshot, old: Snapshot) -> None:
        """Set up and warm what only `new` has, a thread at a time, while the others serve."""
        self._on_each_thread(lambda step, _: step.open(new), new, old)

    def close_versions(self, gone: Snapshot, kept: Snapshot) -> None:
        def close(step: VersionedStep, unit: Unit) -> None:
            try:
                step.close(gone.version_of(unit))
            except Exception as error:
                log.error("teardown failed", extra={"error": describe(error)})

        self._on_each_thread(close, gone, kept)

    def _on_each_thread(self, do: Callable[[VersionedStep, Unit], None], one: Snapshot, other: Snapshot) -> None:
        """For the units that differ between two snapshots."""
        for strand, units in self._units.items():
            if own := [unit for unit in units if one.version_of(unit) is not other.version_of(unit)]:
                self._queues[strand].put(errand := _Errand(do, own, self._counts[strand]))
                errand.done.result()

    def running(self) -> Iterator[tuple[str, object]]:
        """The nodes that are running, each with a value that stays the same while it gets nowhere."""
        for step in self._steps:
            if (calls := step.calls) % 2:
                yield step.step.name, (step, calls, step.step.progress)

    def between_calls(self) -> Iterator[object]:
        """Likewise, a value for each thread that has ended, or has a task but is in no call that `running` shows."""
        yield from (thread for thread in self._threads if not thread.is_alive())
        for step, began in self._busy.copy().values():
            if not (calls := step.calls) % 2:
                yield step, began, calls

    def stop(self) -> None:
        for future in list(self._open):
            with suppress(BaseException):
                future.result()
        for strand, count in self._counts.items():
            for _ in range(count):
                self._queues[strand].put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, strand: _Strand, resources: Resources, started: Future[None]) -> None:
        try:
            with ExitStack() as stack:
                steps: dict[Unit | None, Attempts] = {
                    unit: self._open_step(unit, resources, stack) for unit in self._units[strand]
                }
                self._steps += steps.values()
                started.set_result(None)
                while item := self._queues[strand].get():
                    if isinstance(item, _Errand):
                        item.visit(steps, self._queues[strand])
                    else:
                        self._follow(item, strand, steps, resources.snapshots)
                    del item
        except BaseException as error:
            if started.done():
                log.error("teardown failed", extra={"error": describe(error)})
            else:
                started.set_exception(error)

    def _open_step(self, unit: Unit, resources: Resources, stack: ExitStack) -> Attempts:
        step, book = VersionedStep(unit, resources, self._metrics_of, stack), self._control_rows
        return Attempts(step, None if book is None else book.setdefault(unit, ControlRows(f'node "{step.name}"')))

    def _follow(
        self, first: Ready, strand: _Strand, steps: Mapping[Unit | None, Attempts], snapshots: Snapshots
    ) -> None:
        """A job may fail on another thread meanwhile, and its snapshot must outlast this one's part in it."""
        ready: Ready | None = first
        snapshot = snapshots.pinned.snapshot = first.job.snapshot
        snapshot.use(1)
        thread = threading.get_ident()
        while ready:
            step = steps[ready.task.unit]
            self._busy[thread] = step, step.calls
            ready = self._hand_on(strand, ready.job.run(ready, step))
        del self._busy[thread]
        snapshots.pinned.snapshot = None
        snapshot.use(-1)

    def _hand_on(self, strand: _Strand, tasks: list[Ready]) -> Ready | None:
        """Returns one for this thread to go on with."""
        own = None
        for ready in tasks:
            if own is None and ready.task.strand == strand:
                own = ready
            else:
                self._queues[ready.task.strand].put(ready)
        return own
