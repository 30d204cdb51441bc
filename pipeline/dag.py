"""A workflow's nodes, sorted into stages."""

import graphlib

from headrace.schemas.errors import suggest
from headrace.schemas.service import Service
from headrace.schemas.source import Where

#: The node that a workflow's inputs come from.
REQUEST = "request"


def node_of(ref: str) -> str:
    """A ref is `NODE.OUTPUT`. Only the output's name may hold dots."""
    return ref.partition(".")[0]


def sort_stages(service: Service, workflow: str) -> list[list[str]]:
    """A node's stage is one more than the highest among its sources."""
    spec, where = service.workflow(workflow), ("workflows", workflow)
    if REQUEST in spec.nodes:
        raise service.source.error((*where, "nodes", REQUEST), f'"{REQUEST}" stands for the inputs; rename the node')

    def source_of(ref: str, place: Where, reader: str) -> str:
        node = node_of(ref)
        if node != REQUEST and node not in spec.nodes:
            raise service.source.error(place, f'{reader} reads "{ref}"; {suggest(node, [REQUEST, *spec.nodes])}')
        return node

    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for name, node in spec.nodes.items():
        refs = {"": node.reads} if isinstance(node.reads, str) else node.reads
        place = (*where, "nodes", name, "reads")
        sources = [source_of(ref, (*place, key), f'node "{name}"') for key, ref in refs.items()]
        sorter.add(name, *(source for source in sources if source != REQUEST))
    for name, ref in spec.outputs.items():
        source_of(ref, (*where, "outputs", name), f'output "{name}"')
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        message = f'workflow "{workflow}" has a cycle: {" -> ".join(cycle)}'
        raise service.source.error((*where, "nodes", cycle[0]), message) from None
    order = {name: index for index, name in enumerate(spec.nodes)}
    stages = []
    while ready := sorter.get_ready():
        stages.append(sorted(ready, key=order.__getitem__))
        sorter.done(*ready)
    return stages
