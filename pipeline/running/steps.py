"""A plan's units, as one thread runs them."""

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from operator import add
from typing import Any, Protocol

from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.engine import Program, Runner
from headrace.pipeline.engines.onnx_runtime import CpuProgram
from headrace.pipeline.engines.pieces import Rows
from headrace.pipeline.op import Batch, EngineOp
from headrace.pipeline.op_metrics import NodeMetrics
from headrace.pipeline.planning.nodes import Node
from headrace.pipeline.planning.plugins import describe
from headrace.pipeline.planning.wiring import MUTATED
from headrace.pipeline.running.forms import FORMS, as_column
from headrace.pipeline.versions.resources import Resources
from headrace.pipeline.versions.snapshot import Snapshot
from headrace.schemas.columns import Column, Columns, ColumnType, type_of
from headrace.schemas.errors import Failure, HeadraceError
from headrace.schemas.timings import OpTiming


class OpTimedOut(Exception):
    pass


class Step(Protocol):
    @property
    def progress(self) -> int:
        """Changes as a long call gets on."""

    def run(
        self,
        columns: Columns,
        rows: int,
        rejected: dict[int, Failure],
        ops: list[OpTiming],
        only: frozenset[str] | None,
    ) -> Columns:
        """Adds to `rejected` count even if it then raises."""


class VersionedStep:
    """A unit on one thread. Around a reload it has a step for each of two versions, and runs the batch's."""

    def __init__(
        self, unit: Node | Chain, resources: Resources, metrics_of: Callable[[str], NodeMetrics], stack: ExitStack
    ) -> None:
        #: The node to blame for an exception that names none.
        self.name = unit.calls[0].node if isinstance(unit, Chain) else unit.name
        self._unit, self._resources, self._metrics_of = unit, resources, metrics_of
        self._steps: dict[object, tuple[Step, ExitStack]] = {}
        stack.callback(lambda: list(map(self.close, list(self._steps))))
        self.open(resources.snapshots.current)
        #: The one that ran last.
        self.latest: Step | None = None

    def open(self, snapshot: Snapshot) -> None:
        version = snapshot.version_of(self._unit)
        with ExitStack() as stack, self._resources.snapshots.pinning(snapshot):
            step = self._open_node(version, stack) if isinstance(version, Node) else ChainStep(version, stack)
            self._steps[version] = step, stack.pop_all()

    def close(self, version: object) -> None:
        if version in self._steps:
            self.latest = None
            self._steps.pop(version)[1].close()

    @property
    def progress(self) -> int:
        return step.progress if (step := self.latest) else 0

    def run(
        self,
        columns: Columns,
        rows: int,
        rejected: dict[int, Failure],
        ops: list[OpTiming],
        only: frozenset[str] | None,
    ) -> Columns:
        self.latest = step = self._steps[self._resources.snapshots.for_batch().version_of(self._unit)][0]
        return step.run(columns, rows, rejected, ops, only)

    def _open_node(self, node: Node, stack: ExitStack) -> Step:
        own = self._resources.noting(node.uses, self._metrics_of(node.name))
        try:
            return (LateStep if issubclass(node.op, EngineOp) else HostStep)(node, own, stack)
        except Exception as error:
            raise HeadraceError(f'node "{node.name}" failed in setup: {describe(error)}') from error


class HostStep:
    """A node whose op is Python. An async one has an event loop of its own, which runs only while it is called."""

    progress = 0

    def __init__(self, node: Node, resources: Resources, stack: ExitStack) -> None:
        self.node = node
        self.op = op = node.new_op()
        self._loop = stack.enter_context(asyncio.Runner()) if node.is_async else None
        self._call(op.setup, resources)
        stack.callback(self._call, op.teardown)

    def run(
        self, columns: Columns, rows: int, rejected: dict[int, Failure], ops: list[OpTiming], only: object
    ) -> Columns:
        node = self.node
        batch = Batch(columns, rows, node.name, node.mutates)
        start = time.time_ns()
        try:
            made = self._loop.run(self._within_timeout(batch)) if self._loop else self.op.process(batch)
        finally:
            rejected.update(batch.rejected)
        end = time.time_ns()
        if made is None and not node.outputs:
            made = {}
        if not (type(made) is dict or isinstance(made, Mapping)) or made.keys() != node.outputs.keys():
            got = list(made) if isinstance(made, Mapping) else type(made).__name__
            raise ValueError(f"process must return a dict of the op's outputs, {list(node.outputs)}; got {got}")
        returned = [(name, name, made[name], kind) for name, kind in node.outputs.items()]
        returned += [(MUTATED + name, name, batch[name], type_of(columns[name])) for name in node.mutates]
        outputs: dict[str, Column] = {}
        for key, name, column, kind in returned:
            try:
                outputs[key], forms = as_column(column, rows, kind)
            except ValueError as error:
                raise ValueError(f'output "{name}": {error}') from None
            if forms:
                outputs[FORMS] = list(map(add, outputs.get(FORMS, [""] * rows), forms))
        ops.append(OpTiming(node.name, node.op_name, node.stage, rows, start, end, None, batch.marks, batch.counts))
        return outputs

    def _call(self, method: Callable[..., Any], *arguments: object) -> None:
        """An async op's `setup` and `teardown` run in its loop, whether or not they are async."""

        async def in_loop() -> None:
            if inspect.isawaitable(result := method(*arguments)):
                await result

        if self._loop:
            self._loop.run(in_loop())
        else:
            method(*arguments)

    async def _within_timeout(self, batch: Batch) -> Any:
        process: Any = self.op.process
        try:
            async with asyncio.timeout(self.node.timeout_ms / 1000) as limit:
                return await process(batch)
        except TimeoutError:
            if limit.expired():
                raise OpTimedOut(f"the op took longer than its timeout_ms, {self.node.timeout_ms:,}") from None
            raise
        except asyncio.CancelledError as error:
            raise RuntimeError("the op was cancelled") from error


def _run_pieces(
    program: Program,
    runner: Runner,
    batch: Rows,
    rejected: dict[int, Failure],
    ops: list[OpTiming],
) -> Columns:
    rejected.update(batch.misfits())
    if rejected:
        raise ValueError("some rows do not fit the engines")
    pieces = batch.cut(program.capacity, program.slack)
    for call in (one for one in batch.calls if one.verdict.ids):
        for piece in pieces:
            rejected.update(piece.stray_ids(call))
    if rejected:
        raise ValueError("some rows hold ids outside a model's tables")
    ops += runner.run(pieces)
    rejected.update(batch.overflows())
    return batch.outputs()


class ChainStep:
    """Engine nodes, run piece by piece."""

    def __init__(self, program: Program, stack: ExitStack) -> None:
        self._program = program
        self._runner = program.open(stack)

    @property
    def progress(self) -> int:
        return self._program.chain.stored

    def run(
        self,
        columns: Columns,
        rows: int,
        rejected: dict[int, Failure],
        ops: list[OpTiming],
        only: frozenset[str] | None,
    ) -> Columns:
        return _run_pieces(self._program, self._runner, Rows(self._program.chain, columns, rows, only), rejected, ops)


class LateStep:
    """A tensor op that reads a column of undeclared type. It compiles for each type that it meets."""

    _KEPT = 16
    progress = 0

    def __init__(self, node: Node, resources: Resources, stack: ExitStack) -> None:
        self._node = node
        self._resources = resources
        self._compiled: dict[tuple[ColumnType, ...], CpuProgram] = {}

    def run(
        self, columns: Columns, rows: int, rejected: dict[int, Failure], ops: list[OpTiming], only: object
    ) -> Columns:
        types = {name: type_of(columns[name]) for name in self._node.reads}
        key = tuple(types.values())
        if key not in self._compiled:
            if len(self._compiled) == self._KEPT:
                del self._compiled[next(iter(self._compiled))]
            call = self._node.bind(types, self._resources).call
            assert call
            chain = Chain("onnxruntime", [call], list(call.writes.values()))
            self._compiled[key] = self._resources.backends.cpu.load(chain)
        by_ref = {ref: columns[name] for name, ref in self._node.reads.items()}
        program = self._compiled[key]
        made = _run_pieces(program, program, Rows(program.chain, by_ref, rows), rejected, ops)
        return {ref.partition(".")[2]: column for ref, column in made.items()}
