"""A test engine on a real GPU, for a card that TensorRT refuses.

It stands in for TensorRT alone, running small ONNX graphs with PyTorch's kernels on the stream that it is given.
PyCUDA, the streams, the events, the buffers and the graphs are real.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import onnx
import torch

from tests.simulation import kernels, replaced, tensorrt_as

_TYPES = {1: torch.float32, 6: torch.int32, 7: torch.int64, 9: torch.bool, 10: torch.float16}
# Operators whose second input is a list of axes, which must be read on the host.
_WITH_AXES = {
    "Unsqueeze": lambda x, axes: x.unsqueeze(axes[0]),
    "ReduceSum": lambda x, axes, keepdims=1: x.sum(axes, keepdim=bool(keepdims)),
}
_OPERATORS = {
    "Abs": torch.abs,
    "Add": torch.add,
    "Cast": lambda x, to: x.to(_TYPES[to]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Div": torch.div,
    "Gather": lambda table, ids: torch.nn.functional.embedding(ids, table),
    "Greater": torch.gt,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Mul": torch.mul,
    "ReduceL2": lambda x, axes: x.square().sum(axes, keepdim=True).sqrt(),
    "ReduceMax": lambda x, axes, keepdims=1: x.amax(axes, keepdim=bool(keepdims)),
    "Relu": torch.relu,
    "Tanh": torch.tanh,
    "Where": torch.where,
}


def _prepare(model):
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        options = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
        if node.op_type == "Constant":
            (constants[node.output[0]],) = options.values()
        else:
            nodes.append((node, options))
    on_device = {name: torch.tensor(value, device="cuda") for name, value in constants.items()}
    torch.cuda.synchronize()
    return constants, on_device, nodes


class OnTorch:
    def note(self, call): ...
    def track(self, held): ...
    def touch(self, stream): ...

    def require(self, holds, rule):
        assert holds, rule

    def enqueue(self, context, stream):
        graph = context._engine._graph
        if not hasattr(graph, "prepared"):
            graph.prepared = _prepare(graph.model)
        constants, on_device, nodes = graph.prepared
        # PyTorch's allocator keeps a pool for each stream, so what a graph captures stays valid on that stream.
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            bound = {}
            for name, shape in graph.shapes(context._shapes).items():
                layout = {"shape": shape, "typestr": graph.dtypes[name].str, "data": (context._addresses[name], False)}
                bound[name] = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout | {"version": 2}))
            values = on_device | bound
            for node, options in nodes:
                if node.op_type in _WITH_AXES:
                    axes = list(map(int, constants[node.input[1]]))
                    values[node.output[0]] = _WITH_AXES[node.op_type](values[node.input[0]], axes, **options)
                else:
                    values[node.output[0]] = _OPERATORS[node.op_type](*map(values.get, node.input), **options)
            for name in graph.outputs:
                bound[name].copy_(values[name])
        return True


@contextmanager
def test_engine():
    with replaced(tensorrt_as("tensorrt")), mock.patch.object(kernels, "current", OnTorch()):
        yield


if __name__ == "__main__":
    from headrace.worker.cli import main

    with test_engine():
        main()
