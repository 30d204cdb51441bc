"""What a simulated engine does on the simulated machine."""

import math
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from tests.simulation.machine import Error, Machine, Work

#: Simulated GPU time for each node of a graph.
NODE_MS = 0.25


class Graph:
    def __init__(self, model):
        self.model = model
        self.outputs = [info.name for info in model.graph.output]
        self.dtypes = {
            info.name: onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            for info in (*model.graph.input, *model.graph.output)
        }
        # ONNX's own evaluator really computes in fp16, and is not the product's reference. It is too slow for
        # a real model.
        small = len(model.graph.node) < 100
        self._runner = ReferenceEvaluator(model) if small else onnxruntime.InferenceSession(model.SerializeToString())
        self._shapes = {}

    def run(self, feeds):
        with np.errstate(all="ignore"):
            return dict(zip(self.outputs, self._runner.run(self.outputs, feeds), strict=True))

    def shapes(self, inputs):
        key = tuple(inputs.items())
        if key not in self._shapes:
            made = self.run({name: np.zeros(shape, self.dtypes[name]) for name, shape in inputs.items()})
            self._shapes[key] = inputs | {name: array.shape for name, array in made.items()}
        return self._shapes[key]


class Simulated:
    def note(self, call):
        Machine.current.enter(call)

    def track(self, held):
        Machine.current.objects.add(held)

    def require(self, holds, rule):
        if not holds:
            Machine.current.violate(rule)

    def touch(self, stream):
        Machine.current.submit(stream, Work())

    def enqueue(self, context, stream):
        machine, graph = Machine.current, context._engine._graph
        try:
            machine.enter("execute")
        except Error:
            return False
        if machine.counts["execute"] == machine.refused_run:
            return False
        captured = machine.queues[stream].capture is not None
        self.require(context._has_run or not captured, "a capture with no plain run before it")
        shapes, workspace, version = graph.shapes(context._shapes), context._workspace, context._version
        places = {
            name: (context._addresses[name], math.prod(shape) * graph.dtypes[name].itemsize)
            for name, shape in shapes.items()
        }
        inputs, alive = list(context._shapes), weakref.ref(context)

        def run():
            self.require(alive(), "an execution context is freed while its work is queued")
            frozen = captured and alive()._logger._flavour != "tensorrt_rtx"
            self.require(not frozen or alive()._version == version, "a context changed after its graph's capture")
            if machine.fault_file and Path(machine.fault_file).exists():
                machine.poisoned = True
                return
            tensors = {
                name: machine.view(*places[name]).view(graph.dtypes[name]).reshape(shapes[name]) for name in places
            }
            try:
                made = graph.run({name: tensors[name] for name in inputs})
            except IndexError:
                machine.violate("an engine reads memory that nothing wrote")
            machine.view(*workspace)[:] = machine.garbage(workspace[1])
            for name, array in made.items():
                tensors[name][...] = array

        writes = [workspace, *(places[name] for name in graph.outputs)]
        machine.submit(
            stream, Work(run, [places[name] for name in inputs], writes, None, NODE_MS * len(graph.model.graph.node))
        )
        return True


current = Simulated()
