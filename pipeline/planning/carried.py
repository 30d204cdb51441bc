"""DAGs that requests carry. They wire nodes that were set up at the start, so compiling one loads nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.op import Types
from headrace.pipeline.planning.nodes import Node
from headrace.pipeline.planning.plan import Plan, Task, lone_task
from headrace.pipeline.planning.wiring import Vertex, Wiring
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.codecs.native.carried import CarriedDag
from headrace.schemas.columns import ColumnType
from headrace.schemas.errors import suggest
from headrace.schemas.service.source import Source, Where
from headrace.schemas.service.workflow_spec import InputSpec, NodeSpec, WorkflowSpec


class AllowedNodes:
    """The nodes that a pool's requests may wire, each as a task of its own. It is also their `Binder`."""

    def __init__(self, nodes: Sequence[tuple[str, str]], plans: Mapping[str, Plan], resources: Resources) -> None:
        self._tasks = {f"{flow}.{name}": _alone(plans[flow].makers[name], name, resources) for flow, name in nodes}
        self.tasks = list(self._tasks.values())

    def compile(self, dag: CarriedDag, inputs: Mapping[str, InputSpec]) -> Plan:
        """Raises `ServiceError`."""
        source = Source("workflow", Path())
        nodes = {}
        for name, node in dag.nodes.items():
            with source.blame((), f'node "{name}"'):
                given = {"op": self._find(node.node or name), "when": node.when, "after": node.after}
            nodes[name] = given | {
                key: edges for key, edges in (("reads", node.reads), ("mutates", node.mutates)) if edges
            }
        spec = source.validate(WorkflowSpec, {"inputs": inputs, "nodes": nodes, "outputs": dag.outputs})
        wiring = Wiring(spec, source, (), self)
        return Plan(wiring, list(map(self._task, list(wiring.vertices.values())[1:])), wiring.outputs)

    def node(self, name: str, spec: NodeSpec, stage: int, where: Where) -> Node:
        return replace(self._declared(spec.op), name=name, stage=stage, op_name=spec.op)

    def input_names(self, node: Node) -> tuple[Sequence[str] | None, Sequence[str]]:
        return list(node.inputs), ()

    def bind(self, node: Node, inputs: Types) -> Node:
        declared = self._declared(node.op_name)
        if set(node.mutates) != set(declared.mutates):
            raise ValueError(f"it mutates {', '.join(declared.mutates) or 'nothing'} where it is declared")
        for name, kind in inputs.items():
            if (wanted := declared.inputs[name]) and not _fits(kind, wanted):
                raise ValueError(f'it takes "{name}" as {wanted}, but {node.reads[name]} is {kind or "undeclared"}')
        return node

    def _declared(self, name: str) -> Node:
        node = self._tasks[name].vertices[0].node
        assert node
        return node

    def _find(self, name: str) -> str:
        found = [full for full in self._tasks if name in (full, full.partition(".")[2])]
        if len(found) > 1:
            raise ValueError(f'"{name}" may be {" or ".join(found)}; say which in its "node"')
        if not found:
            raise ValueError(f'this endpoint allows no node "{name}"; {suggest(name, self._tasks)}')
        return found[0]

    def _task(self, vertex: Vertex) -> Task:
        if vertex.node is None:
            return lone_task(vertex, None)
        task = self._tasks[vertex.node.op_name]
        reads = {key: vertex.reads[name] for key, name in task.reads.items()}
        gives = {key: f"{vertex.name}.{name}" for key, name in task.gives.items()}
        return Task(task.unit, [vertex], reads, gives, task.strand, carried=True)


def _alone(task: Task, name: str, resources: Resources) -> Task:
    """Its `reads` and `gives` map the unit's names to the op's."""
    vertex = task.vertices[task.names.index(name)]
    assert vertex.node
    node = replace(vertex.node, reads={key: f"{name}:{key}" for key in vertex.reads})
    if not isinstance(task.unit, Chain):
        return Task(node, [vertex], {key: key for key in node.reads}, {key: key for key in vertex.gives}, task.strand)
    call = node.bind(node.inputs, resources).call
    assert call
    chain = Chain(task.unit.backend, [call], list(call.writes.values()))
    reads, gives = ({ref: key for key, ref in refs.items()} for refs in (node.reads, call.writes))
    return Task(chain, [vertex], reads, gives, task.strand)


def _fits(kind: ColumnType | None, wanted: ColumnType) -> bool:
    """A GPU checks no index, so integers must keep within the declared bound."""
    if kind is None or (kind.dtype, kind.shape) != (wanted.dtype, wanted.shape):
        return False
    return not wanted.bound or 0 < (kind.bound or 0) <= wanted.bound
