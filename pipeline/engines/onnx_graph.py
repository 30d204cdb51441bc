"""Questions about an ONNX graph's structure."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import onnx

#: The operators in which a network spends its time.
HEAVY = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention"})
#: These read a tensor's shape, and none of its values.
SHAPE_READERS = frozenset({"Shape", "Size"})
_DECIDERS = frozenset(
    {
        *("Softmax", "LogSoftmax", "Hardmax", "Sigmoid", "HardSigmoid", "Tanh", "Relu", "Clip", "Sign", "Round"),
        *("ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    }
)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """With those in the bodies of its loops and branches."""
    for node in graph.node:
        yield from _with_bodies(node)


def reads(node: onnx.NodeProto) -> list[str]:
    """A loop or a branch also reads whatever its body names."""
    return [name for one in _with_bodies(node) for name in one.input if name]


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in weights]


def downstream(graph: onnx.GraphProto, names: Iterable[str], stop_at: Collection[str] = ()) -> set[str]:
    """These tensors, and all that is computed from them without passing one of the operators `stop_at`."""
    found = set(names)
    for node in graph.node:
        if node.op_type not in stop_at and not found.isdisjoint(reads(node)):
            found.update(node.output)
    return found


def upstream(graph: onnx.GraphProto, names: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that these tensors are computed by, in the graph's order."""
    wanted, nodes = set(names), []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def from_values(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on what the inputs hold, and not only on their shapes."""
    return downstream(graph, (info.name for info in inputs_of(graph)), SHAPE_READERS)


def sized_by_values(graph: onnx.GraphProto, *stop_at: str) -> set[str]:
    """The tensors whose size depends on what the inputs hold, as a list of hits does."""
    values, found = from_values(graph), set[str]()
    for node in graph.node:
        selects = node.op_type in ("NonZero", "NonMaxSuppression", "Unique", "Compress")
        sources = node.input[:1] if node.op_type.startswith("Scatter") else reads(node)
        if node.op_type not in stop_at and not (values if selects else found).isdisjoint(sources):
            found.update(node.output)
    return found


def scores_behind(graph: onnx.GraphProto, output: str, values: Collection[str]) -> list[str]:
    """What is squashed or decided on between the last heavy operator and this output, among the `values`."""
    wanted, found = {output}, []
    for node in reversed(graph.node):
        if node.op_type not in HEAVY | SHAPE_READERS and not wanted.isdisjoint(node.output):
            wanted.update(node.input)
            found += [name for name in node.input if name in values and node.op_type in _DECIDERS]
    learnt = downstream(
        graph, (name for node in graph.node if node.op_type in HEAVY | {"Gather"} for name in node.output)
    )
    return [name for name in dict.fromkeys(found) if name in learnt]


def tensor_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    """Of the tensors whose type can be worked out."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type for info in (*graph.input, *graph.value_info, *graph.output)}
    types |= {one.name: onnx.helper.make_tensor_type_proto(one.data_type, one.dims) for one in graph.initializer}
    return {name: kind.tensor_type for name, kind in types.items() if kind.tensor_type.elem_type}


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Drops the nodes and weights that no output needs, and the notes of types, which may no longer hold."""
    draft = onnx.GraphProto(node=nodes)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(upstream(draft, outputs := [info.name for info in graph.output]))
    used = {*outputs, *(name for node in graph.node for name in reads(node))}
    unused = {tensor.name for tensor in graph.initializer} - used
    remove_named(graph.initializer, unused)
    remove_named(graph.input, unused)


def remove_named(listed: Any, names: Collection[str]) -> None:
    """From a graph's inputs or weights, without copying those that stay."""
    for at in reversed([at for at, one in enumerate(listed) if one.name in names]):
        del listed[at]


def _with_bodies(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from all_nodes(attribute.g)
