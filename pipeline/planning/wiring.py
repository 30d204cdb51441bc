"""A workflow's edges, checked and resolved: which column each node gets, and on which rows it runs.

A list of sources becomes a merge, and a mutated column a new column of its writer. So no column ever changes.
"""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from headrace.pipeline.op import Op, Types
from headrace.pipeline.planning.dag import REQUEST, Dag, node_of
from headrace.pipeline.planning.nodes import Node, labelled
from headrace.pipeline.planning.plugins import describe
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import ColumnType
from headrace.schemas.errors import HeadraceError, suggest
from headrace.schemas.service.source import Source, Where
from headrace.schemas.service.workflow_spec import NodeSpec, Refs, WorkflowSpec, listed

#: Begins the name under which a node gives a column that it mutated.
MUTATED = "~"


class Binder(Protocol):
    """Where a workflow's nodes come from. Its methods raise `ValueError` at a mistake."""

    def node(self, name: str, spec: NodeSpec, stage: int, where: Where) -> Node: ...

    def input_names(self, node: Node) -> tuple[Sequence[str] | None, Sequence[str]]:
        """Those that it needs, or None for any, and those that it may also be given."""

    def bind(self, node: Node, inputs: Types) -> Node: ...


@dataclass
class FromFile:
    ops: Mapping[str, type[Op[Any]]]
    resources: Resources

    def node(self, name: str, spec: NodeSpec, stage: int, where: Where) -> Node:
        return Node.configure(name, spec, stage, where, self.ops, self.resources)

    def input_names(self, node: Node) -> tuple[Sequence[str] | None, Sequence[str]]:
        return node.new_op().input_names(self.resources), node.op.optional_inputs

    def bind(self, node: Node, inputs: Types) -> Node:
        return node.bind(inputs, self.resources)


@dataclass(eq=False)
class Vertex:
    """A node, or with no `node` a merge, whose one output is `y`."""

    name: str
    node: Node | None
    reads: Mapping[str, str]
    gives: dict[str, ColumnType | None]
    when: str | None = None
    #: The vertices that it waits for, and those of them whose rows bound its own.
    needs: set[str] = field(default_factory=set)
    follows: set[str] = field(default_factory=set)
    #: Every `when` that its rows must meet.
    conditions: frozenset[str] = frozenset()
    #: The node whose windows it takes as rows, if any.
    windows: str = ""

    @property
    def gives_windows(self) -> str:
        return self.name if self.node and self.node.expands else self.windows


class Wiring:
    """Raises a `ServiceError` about the first mistake."""

    def __init__(self, spec: WorkflowSpec, source: Source, where: Where, binder: Binder) -> None:
        self.spec = spec
        self.key = uuid.uuid4().bytes
        self.dag = Dag(spec, source, where)
        inputs = {name: labelled(given.type, REQUEST, name) for name, given in spec.inputs.items()}
        #: Each after all that it needs.
        self.vertices = {REQUEST: Vertex(REQUEST, None, {}, inputs)}
        self.outputs: dict[str, str] = {}
        self._readers: defaultdict[str, list[str]] = defaultdict(list)
        self._writers: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for stage, names in enumerate(self.dag.stages):
            for name in names:
                place = (*where, "nodes", name)
                try:
                    self._add(name, stage, source, place, binder)
                except HeadraceError:
                    raise
                except Exception as error:
                    raise source.error(place, f'node "{name}": {describe(error)}') from error
        for ref, writers in self._writers.items():
            for writer in writers:
                with source.blame((*where, "nodes", writer, "mutates"), f'node "{writer}"'):
                    self._refuse_race(ref, writer)
        for name, refs in spec.outputs.items():
            with source.blame((*where, "outputs", name), f'output "{name}"'):
                self.outputs[name] = self._output(refs)

    @property
    def nodes(self) -> list[Node]:
        return [vertex.node for vertex in self.vertices.values() if vertex.node]

    def type_at(self, ref: str) -> ColumnType | None:
        node, _, output = ref.partition(".")
        if output not in (gives := self.vertices[node].gives):
            reader = self.vertices[node].node
            if reader and output in reader.withheld:
                raise ValueError(f'can\'t read "{ref}": {reader.withheld[output]}')
            if not output:
                raise ValueError(f'"{ref}" is a node; name one of its outputs, as in {ref}.{next(iter(gives), "y")}')
            hint = suggest(ref, [f"{node}.{name}" for name in gives if not name.startswith(MUTATED)])
            raise ValueError(f'reads "{ref}", which "{node}" does not have; {hint}')
        return gives[output]

    def _add(self, name: str, stage: int, source: Source, where: Where, binder: Binder) -> None:
        spec, subject = self.spec.nodes[name], f'node "{name}"'
        node = binder.node(name, spec, stage, where)
        with source.blame((*where, "config"), subject):
            wanted, optional = binder.input_names(node)
        with source.blame((*where, "reads" if spec.reads else "mutates"), subject):
            edges, mutated = self._edges(spec, wanted, optional)
            node.reads, node.mutates = {key: self._merge(refs, name) for key, refs in edges.items()}, list(mutated)
        with source.blame((*where, "when"), subject):
            when = spec.when and self._merge(spec.when, name)
            if when and (kind := self.type_at(when)) and (kind.dtype != "bool" or kind.shape not in ((), (1,))):
                raise ValueError(f"when takes one boolean for each row, but {spec.when} is {kind}")
        with source.blame(where, subject):
            inputs = {key: self.type_at(ref) for key, ref in node.reads.items()}
            node = binder.bind(node, inputs)
            sources = {*map(node_of, [*node.reads.values(), *spec.after, *filter(None, [when])])}
            conditions = frozenset(filter(None, [when])).union(*(self.vertices[one].conditions for one in sources))
            gives = {**node.outputs, **{MUTATED + key: inputs[key] for key in mutated}}
            vertex = Vertex(name, node, node.reads, gives, when, sources, sources, conditions, self._windows(sources))
            if vertex.windows and node.expands:
                raise ValueError(f'it already runs on the windows of "{vertex.windows}", and can\'t cut those again')
            for key, ref in mutated.items():
                if self.vertices[node_of(ref)].gives_windows != vertex.windows:
                    raise ValueError(f"it runs on windows, so it can't mutate {ref}, which they share")
                self._writers[ref][name] = f"{name}.{MUTATED}{key}"
        self.vertices[name] = vertex

    def _edges(
        self, spec: NodeSpec, wanted: Sequence[str] | None, optional: Sequence[str]
    ) -> tuple[dict[str, Refs], dict[str, str]]:
        """All that a node is given, and those of them that it mutates."""
        named = [key for edges in (spec.reads, spec.mutates) if isinstance(edges, dict) for key in edges]
        reads, mutates = (
            edges if isinstance(edges, dict) else self._by_name(edges, wanted, optional, named)
            for edges in (spec.reads, spec.mutates)
        )
        mutated = {key: ref for key, ref in mutates.items() if isinstance(ref, str)}
        if len(mutated) < len(mutates) or reads.keys() & mutates.keys():
            raise ValueError("an input that it mutates has one source, and is not also under reads")
        edges = reads | mutates
        for key, ref in mutated.items():
            if any(ref in listed(refs) for other, refs in edges.items() if other != key):
                raise ValueError(f"it mutates {ref}, so it can't take that as another input too")
        for name in edges if wanted is not None else ():
            if name not in (known := [*(wanted or ()), *optional]):
                raise ValueError(f'its op has no input "{name}"; {suggest(name, known)}')
        for name in wanted or ():
            if name not in edges:
                raise ValueError(f'its op also needs the input "{name}"')
        return edges, mutated

    def _by_name(
        self, node: str, wanted: Sequence[str] | None, optional: Sequence[str], named: Sequence[str]
    ) -> dict[str, Refs]:
        if node not in self.vertices:
            raise ValueError(f"name the input that takes it, as in {{{wanted[0] if wanted else 'x'}: {node}}}")
        has = [name for name in self.vertices[node].gives if not name.startswith(MUTATED)]
        maker = self.vertices[node].node
        for name in wanted or ():
            if name not in has and name not in named:
                if maker and name in maker.withheld:
                    raise ValueError(f'can\'t read "{node}.{name}": {maker.withheld[name]}')
                raise ValueError(
                    f'needs "{name}", but "{node}" has only {", ".join(has)}; write reads: {{{name}: {node}.OUTPUT}}'
                )
        unasked = [name for name in has if not (maker and name in maker.op.optional_outputs)]
        offered = [*wanted, *(name for name in optional if name in has)] if wanted else unasked
        if not (edges := [name for name in offered if name not in named]) and not named:
            raise ValueError(f'"{node}" has no outputs')
        return {name: f"{node}.{name}" for name in edges}

    def _merge(self, refs: Refs, reader: str) -> str:
        """The one column that stands for these, as the reader's ancestors left them."""
        choices: list[str] = []
        for ref in listed(refs):
            self.type_at(ref)
            self._readers[ref].append(reader)
            writers = self._writers.get(ref, {})
            for version in [*(writers[one] for one in reversed(writers) if one in self.dag.ancestors[reader]), ref]:
                choices.append(version)
                if self.vertices[node_of(version)].conditions == self.vertices[node_of(ref)].conditions:
                    break
        if len(choices) == 1:
            return choices[0]
        types, last = list(map(self.type_at, choices)), self.vertices[node_of(choices[-1])]
        if len(known := dict.fromkeys(map(str, filter(None, types)))) > 1:
            raise ValueError(f"the sources in a list must be of one type, but they are {' and '.join(known)}")
        if len({self.vertices[node_of(ref)].gives_windows for ref in choices}) > 1:
            raise ValueError("the sources in a list must all hold rows, or all the same node's windows")
        name = f"#{len(self.vertices)}"
        # A source of undeclared type is held to the others' as it runs.
        kind = next(filter(None, types), None)
        kind = kind if len(set(types)) == 1 else kind and ColumnType(kind.dtype, kind.shape)
        self.vertices[name] = Vertex(
            name,
            None,
            {str(at): ref for at, ref in enumerate(choices)},
            {"y": kind if kind and kind.lengths else labelled(kind, name, "y")},
            needs=set(map(node_of, choices)),
            follows={last.name},
            conditions=last.conditions,
            windows=last.gives_windows,
        )
        return f"{name}.y"

    def _windows(self, sources: set[str]) -> str:
        cutters = sorted({self.vertices[name].gives_windows for name in sources} - {""})
        if len(cutters) > 1:
            raise ValueError(f'it can\'t take both the windows of "{cutters[0]}" and those of "{cutters[1]}"')
        return cutters[0] if cutters else ""

    def _refuse_race(self, ref: str, writer: str) -> None:
        for reader in self._readers[ref]:
            if not (reader == writer or reader in self.dag.ancestors[writer] or writer in self.dag.ancestors[reader]):
                raise ValueError(
                    f'it mutates {ref} while "{reader}" may be reading it; give one of the two an `after` on the other'
                )

    def _output(self, refs: Refs) -> str:
        for ref in listed(refs):
            if writers := self._writers.get(ref):
                raise ValueError(f'"{next(iter(writers))}" mutates {ref}, so it can\'t be an output')
        last = self.vertices[node_of(ref := self._merge(refs, ""))]
        if last.conditions:
            raise ValueError(
                f"{listed(refs)[-1]} runs on some rows only; end a list of sources with one that always runs"
            )
        if last.gives_windows and (kind := self.type_at(ref)) and kind.varies:
            raise ValueError(f"{listed(refs)[-1]} varies in length within each window, and a result can't hold that")
        return ref
