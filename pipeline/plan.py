"""A workflow compiled to steps: a host node alone, or a chain of engine nodes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from headrace.pipeline.dag import node_of
from headrace.pipeline.engines.chain import Call, Chain
from headrace.pipeline.nodes import Node, bind_nodes
from headrace.pipeline.plugins import load_ops
from headrace.pipeline.resources import Resources
from headrace.schemas.service_file import BackendName


@dataclass(frozen=True, eq=False)
class Plan:
    workflow: str
    nodes: list[Node]
    steps: list[Node | Chain]
    #: For each step, the columns that nothing needs after it.
    releases: list[list[str]]
    outputs: Mapping[str, str]

    @property
    def chains(self) -> list[Chain]:
        return [step for step in self.steps if isinstance(step, Chain)]

    @property
    def models(self) -> dict[str, str]:
        """The version of each of the service's models that this plan runs."""
        calls = (call for chain in self.chains for call in chain.calls)
        return {call.model.name: call.model.version for call in calls if call.model.version}


def compile_plans(workflows: Iterable[str], resources: Resources) -> dict[str, Plan]:
    ops = load_ops(resources.service)
    return {name: _compile(name, bind_nodes(name, ops, resources), resources) for name in dict.fromkeys(workflows)}


def sources_of(step: Node | Chain) -> Iterable[str]:
    return step.reads.values() if isinstance(step, Node) else step.inputs


def _compile(workflow: str, nodes: list[Node], resources: Resources) -> Plan:
    outputs = resources.service.workflow(workflow).outputs
    steps: list[Node | Chain] = []
    position: dict[str, int] = {}
    # Host nodes go first within a stage, so that more engine nodes can join one chain.
    for node in sorted(nodes, key=lambda node: (node.stage, node.call is not None)):
        latest = max(position.get(node_of(ref), -1) for ref in node.reads.values())
        if node.call is None:
            steps.append(node)
            position[node.name] = len(steps) - 1
            continue
        backend = _place(node.call, steps[latest] if latest >= 0 else None, resources)
        for index in range(max(latest, 0), len(steps) + 1):
            if index == len(steps):
                steps.append(Chain(backend))
            chain = steps[index]
            if isinstance(chain, Chain) and chain.backend == backend and chain.admits(node.call):
                chain.calls.append(node.call)
                position[node.name] = index
                break

    needed = set(outputs.values())
    releases = []
    for step in reversed(steps):
        if isinstance(step, Chain):
            step.outputs = [ref for call in step.calls for ref in call.writes.values() if ref in needed]
        made = [f"{step.name}.{name}" for name in step.outputs] if isinstance(step, Node) else []
        releases.append([ref for ref in {*sources_of(step), *made} if ref not in needed])
        needed.update(sources_of(step))
    return Plan(workflow, nodes, steps, releases[::-1], outputs)


def _place(call: Call, source: Node | Chain | None, resources: Resources) -> BackendName:
    """A tensor op runs where its input is, so that no tensor travels for its sake."""
    if call.model.version:
        return resources.backends.place(call.model)
    return source.backend if isinstance(source, Chain) and source.admits(call) else "onnxruntime"
