"""Nodes: each one's op, config, edges and types, checked against the others'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.pipeline.dag import REQUEST, node_of, sort_stages
from headrace.pipeline.engines.chain import Call
from headrace.pipeline.op import EngineOp, Op, Types
from headrace.pipeline.plugins import describe
from headrace.pipeline.resources import Resources
from headrace.schemas.columns import ColumnType
from headrace.schemas.errors import HeadraceError, suggest
from headrace.schemas.source import Where


@dataclass(eq=False)
class Node:
    name: str
    op_name: str
    op: type[Op[Any]]
    config: Any
    stage: int
    where: Where
    #: The op's name for each column, and that column's `NODE.OUTPUT`.
    reads: Mapping[str, str] = field(default_factory=dict)
    outputs: Types = field(default_factory=dict)
    #: Set where the node runs on an engine and its types are known at start.
    call: Call | None = None

    def new_op(self) -> Op[Any]:
        op = self.op()
        op.config = self.config
        return op

    def bind(self, inputs: Types, resources: Resources) -> "Node":
        """This node with the outputs that these inputs give. Raises `ValueError` if they don't suit it."""
        op = self.new_op()
        if isinstance(op, EngineOp) and (model := op.model(inputs, resources)):
            takes, gives = model.bind(inputs, self.reads, self.name)
            call = Call(self.name, self.op_name, self.stage, model, self.reads, takes, gives, op.per_position)
            return replace(self, outputs=gives, call=call)
        outputs = op.output_types(inputs, resources)
        if not all(kind is None or isinstance(kind, ColumnType) for kind in outputs.values()):
            raise ValueError('output_types must give a ColumnType for each output, such as ColumnType("int64", (-1,))')
        return replace(self, outputs={name: _labelled(kind, self.name, name) for name, kind in outputs.items()})


def _labelled(kind: ColumnType | None, node: str, output: str) -> ColumnType | None:
    """An op's label for equal lengths holds within its node only."""
    return replace(kind, lengths=f"{node}.{kind.lengths or output}") if kind and kind.varies else kind


def bind_nodes(workflow: str, ops: Mapping[str, type[Op[Any]]], resources: Resources) -> list[Node]:
    """A workflow's nodes in stage order, or a `ServiceError` about the first mistake."""
    service = resources.service
    source, spec = service.source, service.workflow(workflow)
    made: dict[str, Types] = {
        REQUEST: {name: _labelled(given.type, REQUEST, name) for name, given in spec.inputs.items()}
    }
    nodes = []
    for stage, names in enumerate(sort_stages(service, workflow)):
        for name in names:
            node = _configure(workflow, name, stage, ops, resources)
            try:
                with source.blame((*node.where, "config"), f'node "{name}"'):
                    wanted = node.new_op().input_names(resources)
                with source.blame((*node.where, "reads"), f'node "{name}"'):
                    node.reads = _edges(spec.nodes[name].reads, wanted, made)
                with source.blame(node.where, f'node "{name}"'):
                    node = node.bind({key: _type_at(ref, made) for key, ref in node.reads.items()}, resources)
            except HeadraceError:
                raise
            except Exception as error:
                raise source.error(node.where, f'node "{name}": {describe(error)}') from error
            made[name] = node.outputs
            nodes.append(node)
    for name, ref in spec.outputs.items():
        with source.blame(("workflows", workflow, "outputs", name), f'output "{name}"'):
            _type_at(ref, made)
    return nodes


def _configure(workflow: str, name: str, stage: int, ops: Mapping[str, type[Op[Any]]], resources: Resources) -> Node:
    source, spec = resources.service.source, resources.service.workflow(workflow).nodes[name]
    where = ("workflows", workflow, "nodes", name)
    if spec.op not in ops:
        raise source.error((*where, "op"), f'node "{name}": unknown op "{spec.op}"; {suggest(spec.op, ops)}')
    op, config = ops[spec.op], None
    if op.config_type is not None:
        config = source.validate(op.config_type, spec.config, (*where, "config"))
    elif spec.config:
        key = next(iter(spec.config))
        raise source.error(
            (*where, "config", key), f'node "{name}": unknown option "{key}"; {spec.op} is no Op[Config]'
        )
    return Node(name, spec.op, op, config, stage, where)


def _edges(reads: str | Mapping[str, str], wanted: Sequence[str] | None, made: Mapping[str, Types]) -> dict[str, str]:
    if isinstance(reads, str):
        if reads not in made:
            raise ValueError(f"name the input that takes it, as in {{{wanted[0] if wanted else 'x'}: {reads}}}")
        for name in wanted or ():
            if name not in made[reads]:
                raise ValueError(
                    f'needs "{name}", but "{reads}" has only {", ".join(made[reads])}; '
                    f"write reads: {{{name}: {reads}.OUTPUT}}"
                )
        return {name: f"{reads}.{name}" for name in wanted or made[reads]}
    for name, ref in reads.items():
        if wanted is not None and name not in wanted:
            raise ValueError(f'its op has no input "{name}"; {suggest(name, wanted)}')
        _type_at(ref, made)
    for name in wanted or ():
        if name not in reads:
            raise ValueError(f'its op also needs the input "{name}"')
    return dict(reads)


def _type_at(ref: str, made: Mapping[str, Types]) -> ColumnType | None:
    node, output = node_of(ref), ref.partition(".")[2]
    if output not in made[node]:
        hint = suggest(ref, [f"{node}.{name}" for name in made[node]])
        raise ValueError(f'reads "{ref}", which "{node}" does not have; {hint}')
    return made[node][output]
