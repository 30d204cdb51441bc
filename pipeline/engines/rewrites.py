"""Changes to an ONNX graph after which any backend can run it, with rows first in every input and output."""

from collections.abc import Mapping

import numpy as np
import onnx

from headrace.pipeline.engines.onnx_graph import all_nodes, inputs_of
from headrace.pipeline.engines.verdict import Feeding, Output

# Before this version, Slice can't be told its end at run time.
_SLICING_OPSET = 10
_AXES_AS_INPUT_OPSET = 13


def make_portable(graph: onnx.GraphProto) -> bool:
    """Mends what converters of scikit-learn's and other libraries' models write. Returns whether there was any.

    A classifier ends in a ZipMap, which turns a tensor of probabilities into a map for each row: the tensor takes its
    place. A StringNormalizer that names no locale asks for one that most containers lack.
    """
    zipped = [node for node in graph.node if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap")]
    for node in zipped:
        node.domain, node.op_type = "", "Identity"
        del node.attribute[:]
    for output in graph.output if zipped else ():
        if output.type.HasField("sequence_type"):
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    normalizers = [node for node in graph.node if node.op_type == "StringNormalizer"]
    for node in normalizers:
        if all(attribute.name != "locale" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
    return bool(zipped or normalizers)


def needs_rewriting(feeding: Feeding, outputs: Mapping[str, Output]) -> bool:
    return bool(feeding.fills or feeding.settings or feeding.scalars or feeding.axes or _moved(feeding, outputs))


def _moved(feeding: Feeding, outputs: Mapping[str, Output]) -> dict[str, Output]:
    return {name: one for name, one in outputs.items() if one.axis != 0 or one.squeezed or feeding.fills}


def put_rows_first(model: onnx.ModelProto, feeding: Feeding, outputs: Mapping[str, Output]) -> onnx.ModelProto:
    """Its inputs and outputs keep their names."""
    opset = next((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), None)
    if opset is None:
        model.opset_import.append(onnx.helper.make_opsetid("", _SLICING_OPSET))
    elif opset < _SLICING_OPSET and feeding.fills:
        model = onnx.version_converter.convert_version(model, _SLICING_OPSET)
    graph = model.graph
    inputs = inputs_of(graph)
    # An input that is also an output has rows first already.
    outputs = {name: one for name, one in _moved(feeding, outputs).items() if all(name != info.name for info in inputs)}
    inner = {name: f"{name}/inner" for name in (*(info.name for info in inputs), *outputs)}
    for node in all_nodes(graph):
        for names in (node.input, node.output):
            names[:] = [inner.get(name, name) for name in names]
    before, after = _Nodes("inputs", opset or _SLICING_OPSET), _Nodes("outputs", opset or _SLICING_OPSET)
    for info in inputs:
        before.add("Identity", _fed(before, info, feeding), output=inner[info.name])
    counted = next((info for info in inputs if info.name not in feeding.settings), inputs[0])
    rows = after.add("Gather", after.add("Shape", counted.name), after.constant([0]))
    for info in graph.output:
        if output := outputs.get(info.name):
            after.add("Identity", _given(after, inner[info.name], output, feeding, rows), output=info.name)
            _declare(info, [None if size == -1 else size for size in output.shape])
    nodes = [*before.nodes, *graph.node, *after.nodes]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    return model


class _Nodes:
    def __init__(self, prefix: str, opset: int) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self._prefix = prefix

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: object) -> str:
        output = output or f"headrace/{self._prefix}/{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, inputs, [output], None, None, None, None, **attributes))
        return output

    def constant(self, values: object) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.asarray(values, np.int64)))


def _fed(nodes: _Nodes, info: onnx.ValueInfoProto, feeding: Feeding) -> str:
    name, sizes = info.name, [dim.dim_value or dim.dim_param or None for dim in info.type.tensor_type.shape.dim]
    if name in feeding.settings:
        _declare(info, sizes)
        return nodes.add("Gather", name, nodes.constant(0))
    axis = feeding.axes.get(name, 0)
    _declare(info, [] if name in feeding.scalars else sizes[:axis] + sizes[axis + 1 :])
    if name in feeding.scalars:
        name = nodes.add("Reshape", name, nodes.constant([-1, 1]))
    if feeding.fills:
        copies = nodes.add("Gather", name, nodes.constant([0] * (feeding.fixed_rows or 1)))
        name = nodes.add("Concat", name, copies, axis=0)
    if feeding.fixed_rows:
        name = nodes.add("Gather", name, nodes.constant(range(feeding.fixed_rows)))
    return nodes.add("Transpose", name, perm=[*range(1, axis + 1), 0, *range(axis + 1, len(sizes))]) if axis else name


def _given(nodes: _Nodes, name: str, output: Output, feeding: Feeding, rows: str) -> str:
    axis, shape = output.axis, output.shape
    if axis is None:
        if output.squeezed:
            return nodes.add("Reshape", name, nodes.constant([1, *shape]))
        is_input = nodes.opset >= _AXES_AS_INPUT_OPSET
        return nodes.add("Unsqueeze", name, nodes.constant([0])) if is_input else nodes.add("Unsqueeze", name, axes=[0])
    if output.squeezed:
        ran = nodes.add("Add", rows, nodes.constant([int(feeding.spare_row)]))
        parts = [nodes.constant([size]) for size in shape]
        parts.insert(axis, nodes.constant([feeding.fixed_rows]) if feeding.fixed_rows else ran)
        name = nodes.add("Reshape", name, nodes.add("Concat", *parts, axis=0))
    if axis:
        name = nodes.add("Transpose", name, perm=[axis, *(at for at in range(len(shape) + 1) if at != axis)])
    return nodes.add("Slice", name, nodes.constant([0]), rows, nodes.constant([0])) if feeding.fills else name


def _declare(info: onnx.ValueInfoProto, row_shape: list[int | str | None]) -> None:
    info.type.CopyFrom(onnx.helper.make_tensor_type_proto(info.type.tensor_type.elem_type, ["rows", *row_shape]))
