"""Workflows drawn for a terminal, for Mermaid and for Graphviz."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from headrace.pipeline.op import Types
from headrace.pipeline.planning.dag import REQUEST, edges_of, node_of
from headrace.schemas.service.workflow_spec import WorkflowSpec, listed

# No node can have this name.
_RESULT = "the result"


@dataclass
class Sketch:
    name: str
    spec: WorkflowSpec
    stages: list[list[str]]
    #: Each node's outputs, or why they could not be worked out.
    made: Mapping[str, Types] = field(default_factory=dict)
    unchecked: str | None = None
    #: What there is to say about a node, after its name.
    notes: Sequence[tuple[str, str]] = ()

    @property
    def boxes(self) -> dict[str, list[str]]:
        """The lines of each box's label."""
        nodes = {name: [name, node.op] for name, node in self.spec.nodes.items()}
        return {REQUEST: [REQUEST, *self.spec.inputs], **nodes, _RESULT: ["result", *self.spec.outputs]}

    def arrows(self) -> Iterator[tuple[str, str, str, bool]]:
        """From, to, label, and whether it only decides when or where a node runs."""
        labels: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
        for name, node in self.spec.nodes.items():
            for (kind, *_), ref in edges_of(node):
                labels[node_of(ref), name, str(kind)].append(ref.partition(".")[2])
        for output, refs in self.spec.outputs.items():
            for ref in listed(refs):
                labels[node_of(ref), _RESULT, "reads"].append(output)
        for (source, target, kind), names in labels.items():
            label = f"{'' if kind == 'reads' else kind} {', '.join(names)}".strip()
            yield source, target, label, kind in ("when", "after")


def _text(sketches: Sequence[Sketch]) -> Iterator[str]:
    for sketch in sketches:
        spec = sketch.spec
        inputs = ", ".join(f"{key}: {given.type}" for key, given in spec.inputs.items())
        yield f"workflow {sketch.name} ({inputs}){'' if spec.parallel else ', one node at a time'}"
        if sketch.unchecked:
            yield f"  only its stages are checked: {sketch.unchecked}"
        for stage, names in enumerate(sketch.stages):
            for name in names:
                made = sketch.made.get(name, {})
                outputs = ", ".join(f"{key}: {kind}" if kind else key for key, kind in made.items())
                yield f"  stage {stage}  {name} ({spec.nodes[name].op}){f' -> {outputs}' if outputs else ''}"
                edges: defaultdict[object, list[str]] = defaultdict(list)
                for (kind, *_), ref in edges_of(spec.nodes[name]):
                    edges[kind].append(ref)
                yield "           | " + "; ".join(f"{kind} {', '.join(refs)}" for kind, refs in edges.items())
                yield from (f"           | {note}" for node, note in sketch.notes if node == name)
        outputs = ", ".join(f"{key} = {' or else '.join(listed(refs))}" for key, refs in spec.outputs.items())
        yield f"  outputs  {outputs}"


def _mermaid(sketches: Sequence[Sketch]) -> Iterator[str]:
    def text(plain: str) -> str:
        return re.sub(r"[^\w ,.-]", lambda found: f"#{ord(found[0])};", plain)

    yield "flowchart LR"
    for number, sketch in enumerate(sketches):
        ids = {name: f"n{number}_{at}" for at, name in enumerate(sketch.boxes)}
        yield f'  subgraph w{number} ["{text(sketch.name)}"]'
        for name, lines in sketch.boxes.items():
            yield f'    {ids[name]}["{"<br>".join(map(text, lines))}"]'
        for source, target, label, dashed in sketch.arrows():
            note = f'|"{text(label)}"|' if label else ""
            yield f"    {ids[source]} {'-.->' if dashed else '-->'}{note} {ids[target]}"
        yield "  end"


def _dot(sketches: Sequence[Sketch]) -> Iterator[str]:
    def quoted(*lines: str) -> str:
        return '"' + "\\n".join(re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in lines) + '"'

    yield from ("digraph {", "  rankdir=LR", "  node [shape=box]")
    for number, sketch in enumerate(sketches):
        ids = {name: f"n{number}_{at}" for at, name in enumerate(sketch.boxes)}
        yield from (f"  subgraph cluster_{number} {{", f"    label={quoted(sketch.name)}")
        yield from (f"    {ids[name]} [label={quoted(*lines)}]" for name, lines in sketch.boxes.items())
        yield from (f"    {{rank=same {' '.join(ids[name] for name in stage)}}}" for stage in sketch.stages)
        for source, target, label, dashed in sketch.arrows():
            yield f"    {ids[source]} -> {ids[target]} [label={quoted(label)}{' style=dashed' * dashed}]"
        yield "  }"
    yield "}"


DRAWINGS: dict[str, Callable[[Sequence[Sketch]], Iterator[str]]] = {"text": _text, "mermaid": _mermaid, "dot": _dot}
