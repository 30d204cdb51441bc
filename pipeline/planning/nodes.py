"""A node: its op and config, and the types that it takes and gives."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.pipeline.engines import binding
from headrace.pipeline.engines.backends import Backends
from headrace.pipeline.engines.chain import Call
from headrace.pipeline.engines.examination.examine import verdict_on
from headrace.pipeline.engines.fp16.judging import judge_half
from headrace.pipeline.engines.model import Model
from headrace.pipeline.op import EngineOp, Op, Types
from headrace.pipeline.versions.resources import Resources, Uses
from headrace.schemas.columns import ColumnType
from headrace.schemas.errors import suggest
from headrace.schemas.service.source import Where
from headrace.schemas.service.workflow_spec import NodeSpec


@dataclass(eq=False)
class Node:
    name: str
    op_name: str
    op: type[Op[Any]]
    config: Any
    stage: int
    timeout_ms: int
    #: The op's name for each column, and that column's `NODE.OUTPUT`.
    reads: Mapping[str, str] = field(default_factory=dict)
    #: Those of `reads` that it may write into.
    mutates: Sequence[str] = ()
    inputs: Types = field(default_factory=dict)
    outputs: Types = field(default_factory=dict)
    #: Why each of its other outputs can't be read.
    withheld: Mapping[str, str] = field(default_factory=dict)
    #: It gives several windows for each row, and the nodes that follow it take each as a row.
    expands: bool = False
    #: Set where the node runs on an engine and its types are known at start.
    call: Call | None = None
    uses: Uses = field(default_factory=Uses)
    common: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def configure(
        cls, name: str, spec: NodeSpec, stage: int, where: Where, ops: Mapping[str, type[Op[Any]]], resources: Resources
    ) -> "Node":
        source = resources.service.source
        if spec.op not in ops:
            raise source.error((*where, "op"), f'node "{name}": unknown op "{spec.op}"; {suggest(spec.op, ops)}')
        op, config = ops[spec.op], None
        if op.config_type is not None:
            config = source.validate(op.config_type, spec.config, (*where, "config"))
        elif spec.config:
            key = next(iter(spec.config))
            message = f'node "{name}": unknown option "{key}"; {spec.op} is no Op[Config]'
            raise source.error((*where, "config", key), message)
        node = cls(name, spec.op, op, config, stage, spec.timeout_ms or op.timeout_ms)
        if spec.timeout_ms and not node.is_async:
            message = f'node "{name}": only an async op can be interrupted; the endpoint\'s op_timeout_ms bounds others'
            raise source.error((*where, "timeout_ms"), message)
        if spec.mutates and op.is_built_in():
            raise source.error((*where, "mutates"), f'node "{name}": {spec.op} writes into nothing; use reads')
        return node

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.op.process)

    @property
    def defaults_from(self) -> str | None:
        """The table that it may give defaults for."""
        return self.config.table if self.op.is_built_in() and "defaulted" in self.outputs and self.uses.tables else None

    def new_op(self) -> Op[Any]:
        op = self.op()
        op.config, op.input_types, op.common = self.config, self.inputs, self.common
        return op

    def bind(self, inputs: Types, resources: Resources) -> "Node":
        """This node with the outputs that these inputs give. Raises `ValueError` if they don't suit it."""
        op, resources = self.new_op(), resources.noting(self.uses)
        if isinstance(op, EngineOp) and (model := op.model(inputs, resources)):
            call = self._call(op, model, inputs, resources.backends)
            others = dict.fromkeys(model.unreadable, "it is not a tensor of numbers or text")
            return replace(
                self, inputs=inputs, outputs=call.gives, withheld=others | call.verdict.unreadable, call=call
            )
        outputs = op.output_types(inputs, resources)
        if not all(kind is None or isinstance(kind, ColumnType) for kind in outputs.values()):
            raise ValueError('output_types must give a ColumnType for each output, such as ColumnType("int64", (-1,))')
        if not op.is_built_in():
            # It may pass an input's type on, and yet give other values.
            outputs = {name: kind and replace(kind, examples=None) for name, kind in outputs.items()}
        outputs = {name: labelled(kind, self.name, name) for name, kind in outputs.items()}
        expands = op.is_built_in() and getattr(op, "expands", False)
        return replace(self, inputs=inputs, outputs=outputs, withheld=op.withheld(), expands=expands)

    def _call(self, op: EngineOp[Any], model: Model, inputs: Types, backends: Backends) -> Call:
        ports = op.ports(list(inputs))
        reads = {port: self.reads[name] for port, name in ports.items()}
        takes, feedings = binding.fit(model, {port: inputs[name] for port, name in ports.items()}, reads)
        half, bounds = None, op.bounds(model, takes)
        if not model.version:
            verdict = binding.trusted(model, takes, op.pad_sides, needs_mask=not op.per_position)
        else:
            try:
                verdict = verdict_on(model, takes, feedings, backends.cache)
                model = model.rewritten(verdict.feeding, verdict.outputs)
                if backends.wants_half(model):
                    half = judge_half(model, takes, verdict, backends.cache)
            except ValueError as error:
                raise ValueError(f'model "{model.name}" can\'t be served: {error}') from None
        gives = binding.given(model, takes, verdict, self.name)
        return Call(self.name, self.op_name, self.stage, model, reads, takes, gives, verdict, op.tied, bounds, half)


def labelled(kind: ColumnType | None, node: str, output: str) -> ColumnType | None:
    """An op's label for equal lengths holds within its node only."""
    return replace(kind, lengths=f"{node}.{kind.lengths or output}") if kind and kind.varies else kind
