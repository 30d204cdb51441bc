"""Ids that lie outside a model's tables. TensorRT checks no index, and a negative one counts from the end."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx

from headrace.pipeline.engines import onnx_graph
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.engines.sessions import open_reference
from headrace.pipeline.engines.verdict import IdCheck
from headrace.schemas.columns import Array, ColumnType


def find_id_check(model: OnnxModel, takes: Mapping[str, ColumnType], length: int) -> IdCheck | None:
    """None where it looks nothing up, or reads only a tokenizer's ids, all of which fit at this `length`."""
    proto = model.proto()
    graph, sizes = proto.graph, _table_sizes(proto)
    if not sizes:
        return None
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sizes)
    onnx_graph.set_nodes(graph, graph.node)
    onnx.load_external_data_for_model(proto, str(model.folder))
    check = IdCheck(proto.SerializeToString(), tuple(takes), sizes)
    read = {*sizes, *(name for node in graph.node for name in onnx_graph.reads(node))}
    if all(kind.examples and (kind.bound or kind.is_mask) for name, kind in takes.items() if name in read):
        extremes = {
            name: np.full((1, *kind.shape_at(length)), (kind.bound or 2) - 1, kind.dtype)
            for name, kind in takes.items()
        }
        if not open_id_check(check)(extremes):
            return None
    onnx_graph.remove_named(graph.input, takes.keys() - read)
    return IdCheck(proto.SerializeToString(), tuple(name for name in takes if name in read), sizes)


def open_id_check(check: IdCheck) -> Callable[[Mapping[str, Array]], str | None]:
    """It takes a piece's inputs, and says what is wrong with their ids, if anything."""
    run = open_reference(check.graph, threads=1)

    def complaint(inputs: Mapping[str, Array]) -> str | None:
        try:
            made = run(inputs)
        except ValueError:
            return "an id is outside the model's table"
        # With several sizes, the last dimension of the indices holds one for each.
        columns = (
            (made[name][..., at] if sizes[1:] else made[name], size)
            for name, sizes in check.sizes.items()
            for at, size in enumerate(sizes[: made[name].shape[-1]] if sizes[1:] else sizes)
        )
        for indices, size in columns:
            least, most = indices.min(initial=0), indices.max(initial=0)
            # A model may count from the end on purpose.
            is_negative = least < 0 and any(np.any(one < 0) for one in inputs.values() if one.dtype.kind in "if")
            if most >= size or least < -size or is_negative:
                return f"an id is outside the model's table, which has the ids 0 to {size - 1}"
        return None

    return complaint


def _table_sizes(proto: onnx.ModelProto) -> dict[str, list[int]]:
    """By the tensor of indices, where requests supply those, and the network does not compute them."""
    graph = proto.graph
    inputs = [info.name for info in onnx_graph.inputs_of(graph)]
    varying = onnx_graph.downstream(graph, inputs)
    heavy = (name for node in graph.node if node.op_type in onnx_graph.HEAVY for name in node.output)
    learnt = (name for node in graph.node if node.op_type.endswith(("Classifier", "Regressor")) for name in node.output)
    supplied = onnx_graph.from_values(graph) - onnx_graph.downstream(graph, [*heavy, *learnt])
    lookups = [node for node in graph.node if node.op_type in ("Gather", "GatherElements", "GatherND")]
    lookups = [node for node in lookups if node.input[0] not in varying and node.input[1] in supplied]
    types, sizes = onnx_graph.tensor_types(proto) if lookups else {}, dict[str, list[int]]()
    for node in lookups:
        table, indices = node.input
        axis = next((one.i for one in node.attribute if one.name in ("axis", "batch_dims")), 0)
        if dims := [dim.dim_value for dim in types[table].shape.dim] if table in types else []:
            own = dims[axis:] if node.op_type == "GatherND" else [dims[axis]]
            sizes[indices] = min(own, sizes.get(indices, own))
    return {name: own for name, own in sizes.items() if all(own)}
