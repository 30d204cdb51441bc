"""A workflow's nodes, sorted into stages."""

import graphlib
from collections.abc import Iterator

from headrace.schemas.errors import suggest
from headrace.schemas.service.source import Source, Where
from headrace.schemas.service.workflow_spec import NodeSpec, WorkflowSpec, listed

#: The node that a workflow's inputs come from.
REQUEST = "request"


def node_of(ref: str) -> str:
    """A ref is `NODE.OUTPUT`. Only the output's name may hold dots."""
    return ref.partition(".")[0]


def edges_of(node: NodeSpec) -> Iterator[tuple[Where, str]]:
    """Each ref or node that a node names, with its place in the node."""
    for kind, edges in (("reads", node.reads), ("mutates", node.mutates)):
        for key, refs in ({"": edges} if isinstance(edges, str) else edges).items():
            yield from (((kind, key), ref) for ref in listed(refs))
    yield from ((("after",), name) for name in node.after)
    if node.when:
        yield ("when",), node.when


class Dag:
    """A node's stage is one more than the highest among its sources."""

    def __init__(self, spec: WorkflowSpec, source: Source, where: Where) -> None:
        if REQUEST in spec.nodes:
            raise source.error((*where, "nodes", REQUEST), f'"{REQUEST}" stands for the inputs; rename the node')

        def source_of(ref: str, place: Where, reader: str) -> str:
            if (node := node_of(ref)) != REQUEST and node not in spec.nodes:
                raise source.error(place, f'{reader} reads "{ref}"; {suggest(node, [REQUEST, *spec.nodes])}')
            return node

        sources = {
            name: {source_of(ref, (*where, "nodes", name, *place), f'node "{name}"') for place, ref in edges_of(node)}
            - {REQUEST}
            for name, node in spec.nodes.items()
        }
        for name, refs in spec.outputs.items():
            for ref in listed(refs):
                source_of(ref, (*where, "outputs", name), f'output "{name}"')
        sorter = graphlib.TopologicalSorter({name: sorted(own) for name, own in sources.items()})
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            raise source.error((*where, "nodes", cycle[0]), f"the workflow has a cycle: {' -> '.join(cycle)}") from None
        order = {name: index for index, name in enumerate(spec.nodes)}
        self.stages: list[list[str]] = []
        self.ancestors: dict[str, set[str]] = {}
        while ready := sorter.get_ready():
            self.stages.append(sorted(ready, key=order.__getitem__))
            self.ancestors |= {
                name: sources[name].union(*map(self.ancestors.__getitem__, sources[name])) for name in ready
            }
            sorter.done(*ready)
