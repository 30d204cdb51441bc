"""The steps of a plan, as one executor thread runs them."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.engine import Program, Runner
from headrace.pipeline.engines.pieces import Rows
from headrace.pipeline.nodes import Node
from headrace.pipeline.op import Batch
from headrace.pipeline.resources import Resources
from headrace.schemas.columns import Column, Columns, ColumnType, type_of
from headrace.schemas.errors import Failure
from headrace.schemas.timings import OpTiming


class Step(Protocol):
    #: The node to blame for an exception that names none.
    name: str

    def run(self, columns: Columns, rows: int, rejected: dict[int, Failure], ops: list[OpTiming]) -> Columns:
        """Take and return columns by `NODE.OUTPUT`. Adds to `rejected` count even if it then raises."""


class HostStep:
    """A node whose op is Python."""

    def __init__(self, node: Node, resources: Resources, stack: ExitStack) -> None:
        self.name = node.name
        self._node = node
        self._op = node.new_op()
        self._op.setup(resources)
        stack.callback(self._op.teardown)

    def run(self, columns: Columns, rows: int, rejected: dict[int, Failure], ops: list[OpTiming]) -> Columns:
        node = self._node
        batch = Batch({name: columns[ref] for name, ref in node.reads.items()}, rows, node.name)
        start = time.time_ns()
        try:
            made = self._op.process(batch)
        finally:
            rejected.update(batch.rejected)
        end = time.time_ns()
        if not isinstance(made, Mapping) or made.keys() != node.outputs.keys():
            got = list(made) if isinstance(made, Mapping) else type(made).__name__
            raise ValueError(f"process must return a dict of the op's outputs, {list(node.outputs)}; got {got}")
        outputs = {f"{node.name}.{name}": _column(name, made[name], rows, kind) for name, kind in node.outputs.items()}
        ops.append(OpTiming(node.name, node.op_name, node.stage, rows, start, end, None, batch.marks, batch.counts))
        return outputs


def _column(name: str, column: Column, rows: int, declared: ColumnType | None) -> Column:
    if isinstance(column, list | tuple) and not all(type(item) in (str, bytes) for item in column):
        column = np.asarray(column)
    if isinstance(column, np.ndarray) and column.dtype.kind in "UOT":
        column = column.tolist()
    try:
        kind = type_of(column)
        if len(column) != rows:
            raise ValueError(f"expected {rows} rows, got {len(column)}")
        if declared and (kind.dtype, kind.shape) != (declared.dtype, declared.shape):
            raise ValueError(f"declared as {declared}, got {kind}")
        if kind.dtype == "str":
            "".join(column).encode()  # A lone surrogate would fail later, in every request's encoder.
    except ValueError as error:
        raise ValueError(f'output "{name}": {error}') from None
    return column


class ChainStep:
    """Engine nodes, run piece by piece."""

    def __init__(self, program: Program, stack: ExitStack) -> None:
        self.name = program.chain.calls[0].node
        self._program = program
        self._runner: Runner = program.open(stack)

    def run(self, columns: Columns, rows: int, rejected: dict[int, Failure], ops: list[OpTiming]) -> Columns:
        batch = Rows(self._program.chain, columns, rows)
        rejected.update(batch.misfits())
        if rejected:
            raise ValueError("some rows do not fit the engines")
        ops += self._runner.run(batch.cut(self._program.capacity, self._program.slack))
        rejected.update(batch.overflows())
        return batch.outputs()


class LateStep:
    """A tensor op that reads a column of undeclared type. It compiles for each type that it meets."""

    _KEPT = 16

    def __init__(self, node: Node, resources: Resources, stack: ExitStack) -> None:
        self.name = node.name
        self._node = node
        self._resources = resources
        self._stack = stack
        self._compiled: dict[tuple[ColumnType, ...], ChainStep] = {}

    def run(self, columns: Columns, rows: int, rejected: dict[int, Failure], ops: list[OpTiming]) -> Columns:
        types = {name: type_of(columns[ref]) for name, ref in self._node.reads.items()}
        key = tuple(types.values())
        if key not in self._compiled:
            if len(self._compiled) == self._KEPT:
                del self._compiled[next(iter(self._compiled))]
            call = self._node.bind(types, self._resources).call
            assert call
            chain = Chain("onnxruntime", [call], list(call.writes.values()))
            self._compiled[key] = ChainStep(self._resources.backends.load(chain), self._stack)
        return self._compiled[key].run(columns, rows, rejected, ops)
