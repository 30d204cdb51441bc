"""A graph with some of its nodes in fp16. Its inputs and outputs stay float32."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from headrace.pipeline.engines import onnx_graph

# A mask is added to attention's scores as the least float32, or as -1e9. BERT's own -10,000 does the same, and fits.
_MASKED = -10_000


def float_tensors(proto: onnx.ModelProto) -> tuple[set[str], set[str]]:
    """The tensors that are float32, and those that are known to be of some other type."""
    types = onnx_graph.tensor_types(proto)
    floats = {name for name, kind in types.items() if kind.elem_type == TensorProto.FLOAT}
    return floats, types.keys() - floats


def soften_masks(graph: onnx.GraphProto) -> None:
    """Hugely negative constants that end in a Softmax, and nowhere else, are brought into fp16's range."""
    heavy = {name for node in graph.node if node.op_type in onnx_graph.HEAVY for name in node.input}
    ends = heavy | {info.name for info in graph.output}
    for name, tensor in _constants(graph):
        if tensor.data_type == TensorProto.FLOAT and not tensor.external_data:
            values = numpy_helper.to_array(tensor)
            if (
                values.min(initial=0) <= -1e9
                and ends.isdisjoint(
                    reached := onnx_graph.downstream(graph, [name], {"Softmax", *onnx_graph.SHAPE_READERS})
                )
                and any(node.op_type == "Softmax" and node.input[0] in reached for node in graph.node)
            ):
                softened = np.where(values <= -1e9, np.float32(_MASKED), values)
                tensor.CopyFrom(numpy_helper.from_array(softened, tensor.name))


def convert(proto: onnx.ModelProto, nodes: Collection[int], floats: Collection[str], emulated: bool = False) -> None:
    """`nodes` are places in the graph. `floats` are its float32 tensors.

    ONNX Runtime would compute an fp16 graph in float32 throughout. So an `emulated` one stays float32, and rounds each
    tensor as fp16 would.
    """
    graph, converted, halves = proto.graph, list[onnx.NodeProto](), dict[str, str]()
    weights = {} if emulated else dict(_constants(graph))

    def cast(source: str, target: str, to: int) -> None:
        converted.append(helper.make_node("Cast", [source], [target], to=to))

    def halve(source: str, target: str) -> None:
        cast(source, f"{target}/rounded" if emulated else target, TensorProto.FLOAT16)
        if emulated:
            cast(f"{target}/rounded", target, TensorProto.FLOAT)

    def half_of(name: str) -> str:
        if name not in halves:
            halves[name] = half = f"{name}/fp16"
            if name in weights:
                tensor = numpy_helper.from_array(numpy_helper.to_array(weights[name]).astype(np.float16), half)
                graph.initializer.append(tensor)
            else:
                halve(name, half)
        return halves[name]

    for at, node in enumerate(graph.node):
        if at not in nodes:
            converted.append(node)
            continue
        node.input[:] = [half_of(name) if name in floats else name for name in node.input]
        made = [name for name in node.output if name in floats]
        node.output[:] = [f"{name}/{'exact' if emulated else 'fp16'}" if name in made else name for name in node.output]
        converted.append(node)
        for name in made:
            halves[name] = f"{name}/fp16"
            if emulated:
                halve(f"{name}/exact", halves[name])
            cast(halves[name], name, TensorProto.FLOAT)
    onnx_graph.set_nodes(graph, converted)
    # Before version 4, every weight had to be listed as an input too.
    proto.ir_version = max(proto.ir_version, 4)


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            yield node.output[0], node.attribute[0].t
