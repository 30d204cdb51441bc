"""A workflow with no Kafka, for tests and notebooks."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from concurrent.futures import Future
from os import PathLike
from typing import Self

import msgspec
import numpy as np

from headrace.pipeline.engines.backends import BackendChoice
from headrace.pipeline.executor import Executor
from headrace.pipeline.lane import Outcome
from headrace.schemas.columns import Column, Columns, concatenate, take
from headrace.schemas.errors import Failure, RequestError
from headrace.schemas.inputs import read_inputs
from headrace.schemas.service import Service
from headrace.schemas.timings import OpTiming

# A large call is cut into batches, which the executor's threads overlap.
_BATCH_ROWS = 8192
_BATCH_BYTES = 1 << 30


class Pipeline:
    """Call it with a column for each input, and get a column for each output."""

    def __init__(self, service: Service, workflow: str, backend: BackendChoice = "auto") -> None:
        #: One entry for each run of a node in the last call.
        self.timings: list[OpTiming] = []
        self._inputs = service.workflow(workflow).inputs
        self._workflow = workflow
        self._executor = Executor(service, {workflow: workflow}, backend)
        self._close = weakref.finalize(self, self._executor.close)

    @classmethod
    def from_file(cls, path: str | PathLike[str], workflow: str, backend: BackendChoice = "auto") -> Self:
        return cls(Service.from_file(path), workflow, backend)

    def __call__(self, inputs: Mapping[str, object]) -> dict[str, Column]:
        """Raises `RequestError` for the first row that fails."""
        names = [name for name, spec in self._inputs.items() if not spec.shared]
        given = map(inputs.get, names) if isinstance(inputs, Mapping) else ()
        rows = next((len(value) for value in given if isinstance(value, Sized)), 1)
        if not rows:
            raise RequestError(Failure("bad_request", "the inputs have no rows"))
        parts, timings = [], []
        for start, outcome in self._run(read_inputs(inputs, self._inputs, rows), rows):
            if outcome.failures:
                row = min(outcome.failures)
                raise RequestError(msgspec.structs.replace(outcome.failures[row], row=start + row))
            parts.append(outcome.columns)
            timings += outcome.ops
        self.timings = timings
        return {name: concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, columns: Columns, rows: int) -> Iterator[tuple[int, Outcome]]:
        running: deque[tuple[int, Future[Outcome]]] = deque()
        row_bytes = sum(column[0].nbytes for column in columns.values() if isinstance(column, np.ndarray))
        size = min(_BATCH_ROWS, 1 << (_BATCH_BYTES // max(row_bytes, 1) // 2).bit_length())
        for start in range(0, rows, size):
            end = min(start + size, rows)
            batch = {name: _between(column, start, end) for name, column in columns.items()}
            running.append((start, self._executor.submit(self._workflow, batch, end - start)))
            while len(running) > (self._executor.threads if end < rows else 0):
                first, future = running.popleft()
                yield first, future.result()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _between(column: Column, start: int, end: int) -> Column:
    return column[start:end] if isinstance(column, np.ndarray | list) else take(column, np.arange(start, end))
