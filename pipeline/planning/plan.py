"""A workflow compiled to tasks: a host node alone, a chain of engine nodes, or a merge."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

from headrace.pipeline.engines.chain import Call, Chain
from headrace.pipeline.op import EngineOp
from headrace.pipeline.planning.dag import REQUEST, node_of
from headrace.pipeline.planning.nodes import Node
from headrace.pipeline.planning.plugins import load_ops
from headrace.pipeline.planning.wiring import FromFile, Vertex, Wiring
from headrace.pipeline.versions.loader import Loader
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.service.service_file import BackendName

#: What each thread sets up once, and any number of plans may run.
Unit: TypeAlias = Node | Chain

_MAX_STRANDS = 16


@dataclass(eq=False)
class Task:
    #: None for a merge.
    unit: Unit | None
    vertices: list[Vertex]
    #: The unit's names for its columns, and the plan's.
    reads: Mapping[str, str] = field(default_factory=dict)
    gives: Mapping[str, str] = field(default_factory=dict)
    #: Tasks of one strand share threads. Those that may run side by side have different ones.
    strand: int | Node = 0
    #: Of a chain's nodes, those to run, unless all.
    only: frozenset[str] | None = None
    #: A request wired it, so its unit may go by another name, and be given what it never was before.
    carried: bool = False

    @cached_property
    def names(self) -> list[str]:
        return [vertex.name for vertex in self.vertices]

    @cached_property
    def whens(self) -> list[str]:
        return list({vertex.when for vertex in self.vertices if vertex.when})

    @cached_property
    def uses(self) -> list[str]:
        return [*self.reads.values(), *self.whens]

    @cached_property
    def expands(self) -> bool:
        return isinstance(self.unit, Node) and self.unit.expands

    @cached_property
    def follows(self) -> list[str]:
        return list({name for vertex in self.vertices for name in vertex.follows} - {*self.names})

    @cached_property
    def may_reuse_buffers(self) -> bool:
        """A user's op may write its next batch into the array that it returned."""
        return isinstance(self.unit, Node) and not self.unit.op.is_built_in()


class Plan:
    """`tasks` are in an order in which they could run one after another."""

    def __init__(self, wiring: Wiring, tasks: list[Task], outputs: Mapping[str, str]) -> None:
        self.wiring = wiring
        self.tasks = tasks
        self.outputs = outputs
        self.key = wiring.key + repr(sorted(outputs)).encode()
        self.makers = {name: task for task in tasks for name in task.names}
        self.order = {task: index for index, task in enumerate(tasks)}
        self.waits = {task: _sources(task.vertices, self.makers) - {task} for task in tasks}
        for before, task in pairwise(tasks) if not wiring.spec.parallel else ():
            self.waits[task].add(before)
        self.wakes = {task: [other for other in tasks if task in self.waits[other]] for task in tasks}
        #: A column is released after its last reader, and an output never is.
        self.readers = Counter([*outputs.values(), *(ref for one in tasks for ref in one.uses)])
        self.crosses_threads = len({task.strand for task in tasks if task.unit}) > 1

    @property
    def chains(self) -> list[Chain]:
        return [task.unit for task in self.tasks if isinstance(task.unit, Chain)]

    @property
    def nodes(self) -> list[Node]:
        return [vertex.node for task in self.tasks for vertex in task.vertices if vertex.node]

    @property
    def models(self) -> list[str]:
        """Those of the service's that it runs."""
        engines = (node.call.model.name for node in self.nodes if node.call and node.call.model.version)
        return [*engines, *(name for node in self.nodes for name in sorted(node.uses.models))]

    @property
    def tables(self) -> list[str]:
        return [name for node in self.nodes for name in sorted(node.uses.tables)]

    def pruned(self, outputs: Collection[str]) -> "Plan":
        """For these outputs alone. A node that feeds no output is there for its checks or effects, and stays."""
        vertices = self.wiring.vertices

        def with_sources(names: Iterable[str]) -> set[str]:
            found = set(names)
            for vertex in reversed(vertices.values()):
                found |= vertex.needs if vertex.name in found else set()
            return found

        kept = {name: ref for name, ref in self.outputs.items() if name in outputs}
        feeding = with_sources(map(node_of, self.outputs.values()))
        needed = with_sources([*map(node_of, kept.values()), *(vertices.keys() - feeding)])
        tasks = []
        for task in self.tasks:
            if (own := [vertex for vertex in task.vertices if vertex.name in needed]) == task.vertices:
                tasks.append(task)
            elif own:
                only = frozenset(one.name for one in own)
                gives = {key: ref for key, ref in task.gives.items() if node_of(ref) in needed}
                read = {ref for vertex in own for ref in vertex.reads.values()}
                reads = {key: ref for key, ref in task.reads.items() if ref in read}
                tasks.append(replace(task, vertices=own, reads=reads, gives=gives, only=only))
        return Plan(self.wiring, tasks, kept)


def compile_plans(workflows: Iterable[str], resources: Resources) -> dict[str, Plan]:
    binder = FromFile(load_ops(resources.service), resources)
    return {name: compile_plan(name, binder) for name in dict.fromkeys(workflows)}


def compile_plan(workflow: str, binder: FromFile) -> Plan:
    service = binder.resources.service
    return _compile(
        Wiring(service.workflow(workflow), service.source, ("workflows", workflow), binder), binder.resources
    )


def best_plans(workflows: Iterable[str], loader: Loader) -> dict[str, Plan]:
    """On the versions that a worker would serve, with no engine built."""
    plans: dict[str, Plan] = {}

    def compile_all() -> list[Chain]:
        plans.update(compile_plans(workflows, Resources(loader)))
        return [chain for plan in plans.values() for chain in plan.chains]

    loader.start(compile_all)
    return plans


def lone_task(vertex: Vertex, unit: Node | None) -> Task:
    """For a host node or a merge."""
    return Task(unit, [vertex], vertex.reads, {name: f"{vertex.name}.{name}" for name in vertex.gives})


def _sources(vertices: Iterable[Vertex], makers: Mapping[str, Task]) -> set[Task]:
    return {makers[name] for vertex in vertices for name in vertex.needs if name != REQUEST}


def _compile(wiring: Wiring, resources: Resources) -> Plan:
    tasks: list[Task] = []
    makers: dict[str, Task] = {}
    ancestors: dict[Task, set[Task]] = {}
    for vertex in list(wiring.vertices.values())[1:]:
        sources = _sources([vertex], makers)
        before = sources.union(*map(ancestors.__getitem__, sources))
        if vertex.node and (call := vertex.node.call):
            backend = _place(vertex.node, call, wiring, sorted(sources, key=tasks.index), resources)
            # Joining a chain must not make either wait for more than it would have.
            joinable = (one for one in tasks if before - {one} == ancestors[one])
            task = next((one for one in joinable if _joins(one, vertex, call, backend, one in before)), None)
            task = task or Task(Chain(backend, parallel=wiring.spec.parallel), [])
            assert isinstance(task.unit, Chain)
            task.unit.calls.append(call)
            task.vertices.append(vertex)
        else:
            task = lone_task(vertex, vertex.node)
        makers[vertex.name] = task
        if task not in ancestors:
            ancestors[task] = before
            tasks.append(task)
    for task in tasks:
        if isinstance(chain := task.unit, Chain):
            others = [vertex for one in tasks if one is not task for vertex in one.vertices]
            needed = {*wiring.outputs.values(), *(ref for one in others for ref in [*one.reads.values(), one.when])}
            # An overflow shows only in floats, so in fp16 those that a decision is taken on come back too.
            deciders = [call for call in chain.calls if chain.half_precision and not _gives_floats(call)]
            needed |= {ref for call in deciders for ref in call.reads.values()}
            chain.outputs = [ref for call in chain.calls for ref in call.writes.values() if ref in needed or call.tied]
            chain.require_right_in_half()
            task.reads, task.gives = ({ref: ref for ref in refs} for refs in (chain.inputs, chain.outputs))
    _deal_strands([task for task in tasks if task.unit], ancestors, wiring.spec.parallel)
    return Plan(wiring, tasks, wiring.outputs)


def _gives_floats(call: Call) -> bool:
    return any(kind.dtype.startswith("float") for kind in call.gives.values())


def _joins(task: Task, vertex: Vertex, call: Call, backend: BackendName, follows: bool) -> bool:
    chain, first = task.unit, task.vertices[0]
    if not isinstance(chain, Chain) or chain.backend != backend or not chain.admits(call):
        return False
    if (first.conditions, first.windows) != (vertex.conditions, vertex.windows):
        return False
    # A GPU chain has a stream for each node of a stage. On the CPU, models run side by side as separate chains.
    rivals = [other for other in chain.calls if other.stage == call.stage and other.model.version]
    return backend == "tensorrt" or (follows and not (rivals and call.model.version))


def _place(node: Node, call: Call, wiring: Wiring, sources: list[Task], resources: Resources) -> BackendName:
    """A tensor op runs where its input is, so that no tensor travels for its sake."""
    assert issubclass(node.op, EngineOp)
    if call.model.version:
        return resources.backends.place(call.model)
    if sources and isinstance(chain := sources[-1].unit, Chain) and chain.admits(call):
        return chain.backend
    readers = [one.node.call for one in wiring.vertices.values() if node.name in one.needs and one.node]
    models = [reader.model for reader in readers if reader and reader.model.version]
    return resources.backends.place(models[0]) if node.op.widens and models else "onnxruntime"


def _deal_strands(tasks: list[Task], ancestors: Mapping[Task, set[Task]], parallel: bool) -> None:
    """A task takes the first strand that is sure to be free for it. An async node has one to itself."""
    last: dict[int, Task] = {}
    for turn, task in enumerate(tasks):
        if isinstance(task.unit, Node) and task.unit.is_async:
            task.strand = task.unit
        elif parallel:
            free = (one for one in range(_MAX_STRANDS) if one not in last or last[one] in ancestors[task])
            task.strand = strand = next(free, turn % _MAX_STRANDS)
            last[strand] = task
