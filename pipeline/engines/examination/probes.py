"""A look inside a graph, for what its outputs would hide from example rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from headrace.pipeline.engines import onnx_graph
from headrace.pipeline.engines.model import Model, Run
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.engines.sessions import open_reference
from headrace.schemas.columns import Array

# These take one scale from a whole input.
_DYNAMICALLY_QUANTISED = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "QAttention"}


@dataclass
class Probed:
    """By default, a model that can't be looked into."""

    run: Run
    #: For each output, the scores that it is decided on. A sure classifier gives the same label whatever they are.
    scores: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: For each reduction: the names of its input's and its output's shape, and the outputs that depend on it.
    reductions: Sequence[tuple[str, str, set[str]]] = ()
    #: The outputs that come from a selection whose size depends on the data, and those that are such a list of hits.
    selected: set[str] = field(default_factory=set)
    hits: set[str] = field(default_factory=set)
    is_dynamically_quantised: bool = False
    has_nan_weights: bool = False

    def batch_wide(self, name: str, pieces: Sequence[Mapping[str, Array]]) -> str | None:
        """Why this output depends on a whole batch, although examples may not show it. `pieces` differ in size."""
        if self.is_dynamically_quantised:
            return "it is dynamically quantised, with one scale for a whole batch"
        if name in self.selected:
            return f'"{name}" comes from a selection, such as a list of hits, that all rows of a batch would share'
        for before, after, outputs in self.reductions:
            taken, given = ({tuple(piece[shape]) for piece in pieces} for shape in (before, after))
            if name in outputs and len(taken) > 1 and len(given) == 1:
                return f'a row\'s "{name}" changes with the rows beside it'
        return None


def probe(model: Model) -> Probed:
    if not isinstance(model, OnnxModel):
        return Probed(model.open())
    proto = model.proto()
    graph = proto.graph
    outputs, values = set(model.outputs), onnx_graph.from_values(graph)
    scores = {name: onnx_graph.scores_behind(graph, name, values) for name in outputs}
    selected, hits = (outputs & onnx_graph.sized_by_values(graph, *until) for until in ((), ("Reshape",)))
    reductions = list(_expose_reductions(graph, outputs, values))
    shown = {info.name for info in graph.output}
    graph.output.extend(
        onnx.ValueInfoProto(name=one) for one in {one for own in scores.values() for one in own} - shown
    )
    for node in graph.node:
        for attribute in node.attribute:
            # Example rows can't know which categories belong in which column, so none may be an error.
            if (node.op_type, attribute.name) == ("OneHotEncoder", "zeros"):
                attribute.i = 1
    is_quantised = any(node.op_type in _DYNAMICALLY_QUANTISED for node in onnx_graph.all_nodes(graph))
    inline = (one for one in graph.initializer if one.data_type == one.FLOAT and not one.external_data)
    has_nan = any(np.isnan(onnx.numpy_helper.to_array(one)).any() for one in inline if one.dims)
    run = open_reference(proto.SerializeToString(), model.folder)
    return Probed(run, scores, reductions, selected, hits, is_quantised, has_nan)


def _expose_reductions(
    graph: onnx.GraphProto, outputs: set[str], values: set[str]
) -> Iterator[tuple[str, str, set[str]]]:
    reductions = [
        node for node in graph.node if node.op_type.startswith(("Reduce", "ArgM")) and node.input[0] in values
    ]
    sources = {name: {made for node in onnx_graph.upstream(graph, [name]) for made in node.output} for name in outputs}
    for number, node in enumerate(reductions):
        before, after = f"headrace/reduces/{number}", f"headrace/reduced/{number}"
        for tensor, shape in ((node.input[0], before), (node.output[0], after)):
            graph.node.append(onnx.helper.make_node("Shape", [tensor], [shape]))
            graph.output.append(onnx.ValueInfoProto(name=shape))
        yield before, after, {name for name in outputs if node.output[0] in sources[name]}
