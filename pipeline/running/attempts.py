"""One step on one batch, run so that a bad row fails alone."""

import logging
import traceback
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from headrace.pipeline.engines.engine import DeviceFault, NodeFailed
from headrace.pipeline.planning.plan import Task
from headrace.pipeline.planning.plugins import describe
from headrace.pipeline.running.control_rows import ControlRows, NoControlRow
from headrace.pipeline.running.forms import FORMS
from headrace.pipeline.running.steps import OpTimedOut, VersionedStep
from headrace.schemas.columns import Column, Columns, Indices, concatenate, copy, take, type_of
from headrace.schemas.errors import Failure, RetryLater
from headrace.schemas.timings import OpTiming

log = logging.getLogger(__name__)

_Parts: TypeAlias = list[tuple[Indices, Columns]]
_Result: TypeAlias = tuple[Columns | BaseException, dict[int, Failure]]


#: One row's columns, and which of a chain's nodes ran on it.
_ControlRow: TypeAlias = tuple[Columns, frozenset[str] | None]
#: By unit, for all the threads of a pool.
ControlRowsByUnit: TypeAlias = dict[object, ControlRows[_ControlRow]]


class Attempts:
    """With no `control_rows`, a row that fails alone is always the one at fault."""

    def __init__(self, step: VersionedStep, control_rows: ControlRows[_ControlRow] | None) -> None:
        self.step = step
        #: Counts calls of the step, twice each. So it is odd while one is running.
        self.calls = 0
        self._control_rows = control_rows
        self._logged: set[str] = set()

    def run(
        self,
        task: Task,
        columns: Columns,
        rows: Indices,
        failures: dict[int, Failure],
        forms: dict[int, str],
        ops: list[OpTiming],
        weight: float,
    ) -> tuple[Indices, Columns]:
        """The rows that passed, and what the step made of them. A row counts as `weight` requests.

        `forms` gets each row's, where they differ.
        """
        self._task, self._batch, self._count, self._failures = task, columns, len(rows), failures
        # A request that wires a node badly must not be able to pause the worker.
        self._weight = 0 if task.carried else weight
        try:
            parts = self._attempt(columns, rows, ops)
            passed = self._join(self._noting_forms(parts, forms))
        finally:
            self._batch = {}
        if len(parts) > 1 and not failures and "" not in self._logged:
            self._logged.add("")
            log.warning("node %s failed on a batch but on none of its rows, so it ran in parts", self.step.name)
        if task.carried and (node := task.vertices[0].node):
            failures.update({row: replace(failure, op=node.name) for row, failure in failures.items()})
            ops[:] = [replace(op, name=node.name, stage=node.stage) for op in ops]
        return passed

    def _attempt(self, columns: Columns, rows: Indices, ops: list[OpTiming]) -> _Parts:
        """If the step raises, run it again without the rows that it rejected, or else on each half."""
        made, rejected = self._call(columns, len(rows), ops, self._task.only)
        if isinstance(made, BaseException) and len(rows) == 1 and not rejected:
            if self._control_rows and self._any_passes(self._control_rows):
                made, rejected = self._call(columns, 1, ops, self._task.only)
            if isinstance(made, BaseException):
                rejected.setdefault(0, self._blame(made))
        if not rejected and not isinstance(made, BaseException):
            return [(rows, made)]
        self._failures.update({int(rows[row]): failure for row, failure in rejected.items()})
        kept = np.delete(np.arange(len(rows)), list(rejected))
        if not len(kept):
            return []
        if not isinstance(made, BaseException):
            return [(rows[kept], _take(made, kept))]
        return [
            (part_rows, {ref: copy(column) for ref, column in part.items()})
            for group in ([kept] if rejected else np.array_split(kept, 2))
            for part_rows, part in self._attempt(_take(columns, group), rows[group], ops)
        ]

    def _call(self, columns: Columns, rows: int, ops: list[OpTiming], only: frozenset[str] | None) -> _Result:
        rejected: dict[int, Failure] = {}
        self.calls += 1
        try:
            made = self.step.run(columns, rows, rejected, ops, only)
        except DeviceFault:
            raise
        except RetryLater as error:
            raise (NoControlRow if isinstance(error, NoControlRow) else RetryLater)(
                f'node "{self.step.name}": {error}'
            ) from error
        except (Exception, SystemExit) as error:
            if rows == 1 and not rejected:
                self._log(error)
            return error, rejected
        finally:
            self.calls += 1
        if self._control_rows and len(rejected) < rows:
            self._control_rows.passed(
                lambda: (_row(columns, next(at for at in range(rows) if at not in rejected)), only)
            )
        return made, rejected

    def _any_passes(self, control_rows: ControlRows[_ControlRow]) -> bool:
        controls = control_rows.call(self._count, lambda at: (_row(self._batch, at), self._task.only), self._weight)
        calls = (self._call(columns, 1, [], only) for columns, only in controls)
        return any(not (rejected or isinstance(made, BaseException)) for made, rejected in calls)

    def _blame(self, error: BaseException) -> Failure:
        if isinstance(error, NodeFailed):
            return Failure("op_failed", error.message, error.node)
        if isinstance(error, OpTimedOut):
            return Failure("timeout", str(error), self.step.name)
        return Failure("op_failed", describe(error), self.step.name)

    def _log(self, error: BaseException) -> None:
        """The exception's message may quote the request, so only the sender gets that."""
        stack = "".join(traceback.format_tb(error.__traceback__)[1:])
        if self._control_rows and stack not in self._logged and not isinstance(error, NodeFailed):
            self._logged.add(stack)
            log.warning("op raised", extra={"node": self.step.name, "raised": type(error).__name__, "at": stack})

    def _noting_forms(self, parts: _Parts, forms: dict[int, str]) -> _Parts:
        if len(parts) == 1 and FORMS not in parts[0][1]:
            return parts
        types = [str([type_of(column) for column in made.values()]) for _, made in parts]
        if len(set(types)) > 1 or any(FORMS in made for _, made in parts):
            for (rows, made), kind in zip(parts, types, strict=True):
                forms.update(zip(rows.tolist(), made.get(FORMS, [kind] * len(rows)), strict=True))
        return [(rows, {ref: column for ref, column in made.items() if ref != FORMS}) for rows, made in parts]

    def _join(self, parts: _Parts) -> tuple[Indices, Columns]:
        if len(parts) == 1:
            return parts[0]
        rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in parts)])
        made = {}
        for ref in parts[0][1] if parts else ():
            pieces = [columns[ref] for _, columns in parts]
            if len(set(map(type_of, pieces))) > 1:
                hint = "for rows of differing length, return Ragged.from_rows(...)"
                message = f"the type of {ref} depends on which rows share a batch; {hint}"
                failure = Failure("op_failed", message, self.step.name)
                self._failures.update(dict.fromkeys(rows.tolist(), failure))
                return rows[:0], {}
            made[ref] = concatenate(pieces)
        return rows, made


def _take(columns: Columns, rows: Indices) -> dict[str, Column]:
    return {ref: take(column, rows) for ref, column in columns.items()}


def _row(columns: Columns, row: int) -> Columns:
    return _take(columns, np.array([row]))
