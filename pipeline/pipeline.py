"""A workflow with no Kafka, for tests and notebooks."""

import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sized
from concurrent.futures import Future
from os import PathLike
from typing import Self

import msgspec
import numpy as np
from prometheus_client import CollectorRegistry

from headrace.pipeline.engines.backends import BackendChoice
from headrace.pipeline.planning.plan import Plan
from headrace.pipeline.running.executor import Executor
from headrace.pipeline.running.outcome import Outcome
from headrace.pipeline.versions.snapshot import Snapshot
from headrace.schemas.columns import Column, Columns, between, concatenate
from headrace.schemas.errors import Failure, RequestError, suggest
from headrace.schemas.inputs import read_inputs
from headrace.schemas.service.service import Service
from headrace.schemas.timings import OpTiming

# A large call is cut into batches, which the executor's threads overlap.
_BATCH_ROWS = 8192
_BATCH_BYTES = 1 << 30


class Pipeline:
    """Call it with a column for each input, and get a column for each output."""

    def __init__(self, service: Service, workflow: str, backend: BackendChoice = "auto") -> None:
        #: One entry for each run of a node in the last call.
        self.timings: list[OpTiming] = []
        #: The versions that made the last call's outputs.
        self.models: dict[str, str] = {}
        self.tables: dict[str, str] = {}
        #: Of the last call, the rows that got defaults, and from which tables.
        self.defaults: dict[int, set[str]] = {}
        self._inputs = service.workflow(workflow).inputs
        self._workflow = workflow
        self._executor = Executor.of_workflow(service, workflow, backend)
        #: What its ops declare.
        self.metrics = CollectorRegistry()
        self.metrics.register(self._executor.op_metrics)
        self._close = weakref.finalize(self, self._executor.close)

    @classmethod
    def from_file(cls, path: str | PathLike[str], workflow: str, backend: BackendChoice = "auto") -> Self:
        return cls(Service.from_file(path), workflow, backend)

    def __call__(self, inputs: Mapping[str, object], outputs: Collection[str] | None = None) -> dict[str, Column]:
        """Only the nodes that `outputs` need are run. Raises `RequestError` for the first row that fails."""
        plan = self._executor.plans[self._workflow]
        if outputs is not None:
            outputs = [outputs] if isinstance(outputs, str) else outputs
            for name in set(outputs) - plan.outputs.keys():
                raise RequestError(Failure("bad_request", f'no output "{name}"; {suggest(name, plan.outputs)}'))
            plan = plan.pruned(outputs)
        names = [name for name, spec in self._inputs.items() if not spec.shared]
        given = map(inputs.get, names) if isinstance(inputs, Mapping) else ()
        rows = next((len(value) for value in given if isinstance(value, Sized)), 1)
        if not rows:
            raise RequestError(Failure("bad_request", "the inputs have no rows"))
        parts, timings = [], []
        defaults: dict[int, set[str]] = {}
        with self._executor.snapshot() as snapshot:
            for start, outcome in self._run(plan, snapshot, read_inputs(inputs, self._inputs, rows), rows):
                if outcome.failures:
                    row = min(outcome.failures)
                    raise RequestError(msgspec.structs.replace(outcome.failures[row], row=start + row))
                parts.append(outcome.columns)
                timings += outcome.ops
                defaults |= {start + row: tables for row, tables in outcome.defaults.items()}
            self.models, self.tables = snapshot.model_versions(plan.models), snapshot.table_versions(plan.tables)
        self.timings, self.defaults = timings, defaults
        return {name: concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, plan: Plan, snapshot: Snapshot, columns: Columns, rows: int) -> Iterator[tuple[int, Outcome]]:
        running: deque[tuple[int, Future[Outcome]]] = deque()
        row_bytes = sum(column[0].nbytes for column in columns.values() if isinstance(column, np.ndarray))
        size = min(_BATCH_ROWS, 1 << (_BATCH_BYTES // max(row_bytes, 1) // 2).bit_length())
        for start in range(0, rows, size):
            end = min(start + size, rows)
            batch = {name: between(column, range(start, end)) for name, column in columns.items()}
            running.append((start, self._executor.submit(self._workflow, batch, end - start, plan, snapshot)))
            while len(running) > (self._executor.pools[self._workflow].depth if end < rows else 0):
                first, future = running.popleft()
                yield first, future.result()

    def reload(self) -> None:
        """Take up new versions of models and tables. Calls on other threads go on meanwhile."""
        self._executor.reload()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
