"""One executor thread's run of a plan, in which a bad row fails alone."""

import logging
import time
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from headrace.pipeline.dag import REQUEST
from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.engine import DeviceFault, NodeFailed, Program
from headrace.pipeline.nodes import Node
from headrace.pipeline.op import EngineOp
from headrace.pipeline.plan import Plan, sources_of
from headrace.pipeline.plugins import describe
from headrace.pipeline.resources import Resources
from headrace.pipeline.steps import ChainStep, HostStep, LateStep, Step
from headrace.schemas.columns import Column, Columns, Indices, concatenate, copy, take, type_of
from headrace.schemas.errors import Failure, HeadraceError
from headrace.schemas.timings import OpTiming

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """`columns` hold the workflow's outputs for `rows`, the rows that are not in `failures`."""

    rows: Indices
    columns: dict[str, Column] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    ops: list[OpTiming] = field(default_factory=list)
    took_ns: int = 0


class Lane:
    def __init__(self, plan: Plan, programs: Mapping[Chain, Program], resources: Resources, stack: ExitStack) -> None:
        self._plan = plan
        self._logged: set[tuple[str, str]] = set()
        self._steps = [
            ChainStep(programs[step], stack) if isinstance(step, Chain) else _set_up(step, resources, stack)
            for step in plan.steps
        ]

    def run(self, inputs: Columns, rows: int) -> Outcome:
        outcome, start = Outcome(np.arange(rows)), time.monotonic_ns()
        self._run(inputs, outcome)
        outcome.took_ns = time.monotonic_ns() - start
        return outcome

    def _run(self, inputs: Columns, outcome: Outcome) -> None:
        columns = {f"{REQUEST}.{name}": column for name, column in inputs.items()}
        for planned, step, spent in zip(self._plan.steps, self._steps, self._plan.releases, strict=True):
            before = outcome.rows
            parts = self._attempt(step, {ref: columns[ref] for ref in sources_of(planned)}, before, outcome)
            outcome.rows, made = _join(parts, step.name, outcome)
            if not len(outcome.rows):
                return
            columns = {ref: column for ref, column in columns.items() if ref not in spent}
            if len(outcome.rows) < len(before):
                columns = _take(columns, before.searchsorted(outcome.rows))
            columns |= {ref: column for ref, column in made.items() if ref not in spent}
        # An op may write its next batch into the array that it returned.
        engines = {ref for chain in self._plan.chains for ref in chain.outputs}
        for name, ref in self._plan.outputs.items():
            outcome.columns[name] = columns[ref] if ref in engines else copy(columns[ref])

    def _attempt(self, step: Step, columns: Columns, rows: Indices, outcome: Outcome) -> list[tuple[Indices, Columns]]:
        """Run a step. If it raises, run it again without the rows that it rejected, or else on each half."""
        rejected: dict[int, Failure] = {}
        made = None
        try:
            made = step.run(columns, len(rows), rejected, outcome.ops)
        except DeviceFault:
            raise
        except (Exception, SystemExit) as error:
            if len(rows) == 1 and not rejected:
                rejected[0] = self._blame(step, error)
        if made is not None and not rejected:
            return [(rows, made)]
        outcome.failures.update({int(rows[row]): failure for row, failure in rejected.items()})
        kept = np.delete(np.arange(len(rows)), list(rejected))
        if not len(kept):
            return []
        if made is not None:
            return [(rows[kept], _take(made, kept))]
        return [
            (part_rows, {ref: copy(column) for ref, column in part.items()})
            for group in ([kept] if rejected else np.array_split(kept, 2))
            for part_rows, part in self._attempt(step, _take(columns, group), rows[group], outcome)
        ]

    def _blame(self, step: Step, error: BaseException) -> Failure:
        if isinstance(error, NodeFailed):
            return Failure("op_failed", error.message, error.node)
        # The exception's message may quote the request, so only the sender gets it.
        stack = "".join(traceback.format_tb(error.__traceback__)[1:])
        if (step.name, stack) not in self._logged:
            self._logged.add((step.name, stack))
            log.warning("op raised", extra={"node": step.name, "raised": type(error).__name__, "at": stack})
        return Failure("op_failed", describe(error), step.name)


def _set_up(node: Node, resources: Resources, stack: ExitStack) -> Step:
    try:
        return (LateStep if issubclass(node.op, EngineOp) else HostStep)(node, resources, stack)
    except Exception as error:
        raise HeadraceError(f'node "{node.name}" failed in setup: {describe(error)}') from error


def _take(columns: Columns, rows: Indices) -> dict[str, Column]:
    return {ref: take(column, rows) for ref, column in columns.items()}


def _join(parts: list[tuple[Indices, Columns]], node: str, outcome: Outcome) -> tuple[Indices, Columns]:
    if len(parts) == 1:
        return parts[0]
    rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in parts)])
    made = {}
    for ref in parts[0][1] if parts else ():
        pieces = [columns[ref] for _, columns in parts]
        if len(set(map(type_of, pieces))) > 1:
            failure = Failure("op_failed", f"the type of {ref} depends on which rows share a batch", node)
            outcome.failures.update(dict.fromkeys(rows.tolist(), failure))
            return rows[:0], {}
        made[ref] = concatenate(pieces)
    return rows, made
