"""One batch on its way through a plan. Any thread may advance it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from headrace.pipeline.planning.dag import REQUEST, node_of
from headrace.pipeline.planning.nodes import Node
from headrace.pipeline.planning.plan import Plan, Task
from headrace.pipeline.running import rows as row_sets
from headrace.pipeline.running.attempts import Attempts
from headrace.pipeline.running.outcome import Callers, Outcome
from headrace.pipeline.running.rows import RowSet
from headrace.pipeline.running.summaries import summarise
from headrace.pipeline.versions.snapshot import Snapshot
from headrace.schemas.columns import Column, Columns, Ragged, copy, type_of
from headrace.schemas.errors import Failure
from headrace.schemas.timings import OpTiming


class Ready(NamedTuple):
    """A task whose sources are done, with its rows and their columns."""

    job: "Job"
    task: Task
    rows: RowSet
    columns: Columns


class Job:
    def __init__(self, plan: Plan, snapshot: Snapshot, columns: Columns, rows: int, callers: Callers) -> None:
        self.future: Future[Outcome] = Future()
        self.snapshot = snapshot
        self._plan = plan
        self._callers = callers
        self._outcome = Outcome(np.arange(rows), summaries={span.start: {} for span in callers.traced})
        self._columns = {f"{REQUEST}.{name}": column for name, column in columns.items()}
        #: For each vertex that is done, the rows that its columns hold.
        self._rows = {REQUEST: RowSet(self._outcome.rows)}
        #: By the place of their task in the plan. A row's first failure counts, whichever task finished first.
        self._failures: dict[int, dict[int, Failure]] = {}
        self._readers = dict(plan.readers)
        self._waits = {task: len(sources) for task, sources in plan.waits.items()}
        self._left = len(plan.tasks)
        self._started_ns = 0
        self._lock = threading.Lock()
        # Asking the future would take a lock.
        self._is_over = over = threading.Event()
        self.future.add_done_callback(lambda _: over.set())

    def start(self) -> list[Ready]:
        return self._guarded(self._advance, [task for task, count in self._waits.items() if not count])

    def run(self, ready: Ready, step: Attempts) -> list[Ready]:
        """Returns the tasks that this one made ready."""
        return [] if self._is_over.is_set() else self._guarded(self._run, ready, step)

    def _guarded(self, work: Callable[..., list[Ready]], *arguments: object) -> list[Ready]:
        try:
            return work(*arguments)
        except BaseException as error:
            with suppress(InvalidStateError):
                self.future.set_exception(error)
            return []

    def _run(self, ready: Ready, step: Attempts) -> list[Ready]:
        _, task, rows, given = ready
        self._started_ns = self._started_ns or time.monotonic_ns()
        failures: dict[int, Failure] = {}
        forms: dict[int, str] = {}
        ops: list[OpTiming] = []
        ids, made = step.run(task, given, rows.ids, failures, forms, ops, self._callers.per_row)
        passed = rows if ids is rows.ids else RowSet(ids, rows.are_windows)
        if task.may_reuse_buffers and (self._plan.crosses_threads or task.carried):
            made = {name: copy(column) for name, column in made.items()}
        if task.expands:
            passed, made = row_sets.expand(passed, made)
        for span in self._callers.traced:
            self._outcome.summaries[span.start] |= summarise(task, step.step.latest, passed, made, span)
        if not isinstance(task.strand, int):
            self._outcome.fetched_bytes = max(self._outcome.fetched_bytes, sum(map(_bytes_in, made.values())))
        with self._lock:
            self._outcome.ops += ops
            for own_id, form in forms.items():
                self._outcome.forms.setdefault(rows.row_of(own_id), set()).add(f"{task.names[0]} {form}")
            if "defaulted" in made and isinstance(task.unit, Node) and (table := task.unit.defaults_from):
                for row in passed.owners[made["defaulted"]].tolist():
                    self._outcome.defaults.setdefault(row, set()).add(table)
            self._fail(task, rows, failures)
            return self._advance(self._finish(task, passed, made))

    def _advance(self, tasks: list[Task]) -> list[Ready]:
        """A merge, and a task with no rows, is finished on the spot."""
        ready = []
        for task in tasks:
            rows = self._rows_for(task)
            if task.unit and len(rows.ids):
                ready.append(Ready(self, task, rows, {key: self._read(ref, rows) for key, ref in task.reads.items()}))
            else:
                tasks += self._finish(task, *self._merge(task, rows))
            for ref in task.uses:
                self._readers[ref] -= 1
                if not self._readers[ref]:
                    self._columns.pop(ref, None)
        if not self._left:
            self._complete()
        return ready

    def _rows_for(self, task: Task) -> RowSet:
        rows = self._rows[task.follows[0]]
        for name in task.follows[1:]:
            rows = rows.intersect(self._rows[name])
        if self._failures:
            place = self._plan.order[task]
            rows = rows.without([row for at, own in self._failures.items() if at < place for row in own])
        for ref in task.whens:
            flags = self._read(ref, rows) if len(rows.ids) else np.zeros(0, bool)
            if not isinstance(flags, np.ndarray) or flags.dtype != bool or flags.size != len(rows.ids):
                return self._refuse(task, rows, f"when takes one boolean for each row, but {ref} is {type_of(flags)}")
            rows = rows.where(flags.ravel())
        return rows

    def _read(self, ref: str, rows: RowSet) -> Column:
        return self._rows[node_of(ref)].select(self._columns[ref], rows)

    def _merge(self, task: Task, rows: RowSet) -> tuple[RowSet, Columns]:
        if not len(rows.ids):
            return rows, {}
        held = [(self._rows[node_of(ref)], self._columns.get(ref)) for ref in task.reads.values()]
        merged, column, misfits = row_sets.merge(held, rows, task.vertices[0].gives["y"])
        if len(misfits.ids):
            self._refuse(task, misfits, f"{' and '.join(task.reads.values())} must be of one type to be merged")
        return merged, {"y": column}

    def _refuse(self, task: Task, rows: RowSet, message: str) -> RowSet:
        failure = Failure("op_failed", message, task.names[0] if task.unit else None)
        self._fail(task, rows, dict.fromkeys(rows.ids.tolist(), failure))
        return RowSet(rows.ids[:0], rows.are_windows)

    def _fail(self, task: Task, rows: RowSet, failures: dict[int, Failure]) -> None:
        if failures:
            by_row = {rows.row_of(at): failures[at] for at in sorted(failures, reverse=True)}
            self._failures[self._plan.order[task]] = by_row

    def _finish(self, task: Task, rows: RowSet, made: Columns) -> list[Task]:
        for name in task.names:
            self._rows[name] = rows
        for key, column in made.items():
            if (ref := task.gives.get(key)) in self._readers:
                self._columns[str(ref)] = column
        self._left -= 1
        woken = []
        for other in self._plan.wakes[task]:
            self._waits[other] -= 1
            if not self._waits[other]:
                woken.append(other)
        return woken

    def _complete(self) -> None:
        outcome = self._outcome
        for place in sorted(self._failures, reverse=True):
            outcome.failures |= self._failures[place]
        passed = self._rows[REQUEST].without(list(outcome.failures))
        outcome.rows = passed.ids
        for name, ref in self._plan.outputs.items() if len(passed.ids) else ():
            rows, column, maker = self._rows[node_of(ref)], self._columns[ref], self._plan.makers.get(node_of(ref))
            if rows.are_windows and isinstance(column, Ragged):
                failure = Failure("op_failed", f"{ref} varies in length within each window", node_of(ref))
                outcome.failures |= dict.fromkeys(passed.ids.tolist(), failure)
                outcome.rows, outcome.columns = passed.ids[:0], {}
                break
            column = rows.gather(column, passed)
            outcome.columns[name] = column if maker and maker.unit and not maker.may_reuse_buffers else copy(column)
        outcome.took_ns = time.monotonic_ns() - (self._started_ns or time.monotonic_ns())
        self._columns.clear()
        with suppress(InvalidStateError):
            self.future.set_result(outcome)


def _bytes_in(column: Column) -> int:
    return sum(map(len, column)) if isinstance(column, list) else int(getattr(column, "nbytes", 0))
