"""A loaded TensorRT engine, and its execution contexts. The device must be current for all of it."""

from collections.abc import Mapping
from typing import Any

from headrace.pipeline.engines.chain import Call
from headrace.pipeline.engines.engine import EngineError
from headrace.pipeline.engines.gpu.buckets import Bucket, Profile, input_shapes
from headrace.pipeline.engines.gpu.libraries import Library
from headrace.pipeline.engines.model import Model, Port
from headrace.schemas.service_file import ModelSpec


class Engine:
    def __init__(self, library: Library, name: str, native: Any) -> None:
        self.library = library
        self.name = name
        self._native = native
        trt = library.trt
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        for tensor in map(native.get_tensor_name, range(native.num_io_tensors)):
            if native.is_shape_inference_io(tensor):
                raise EngineError(
                    f'model "{name}" uses the values of "{tensor}" as a shape; give it backend: onnxruntime'
                )
            sizes = tuple(native.get_tensor_shape(tensor))
            shape = ("rows", *("length" if size == -1 else size for size in sizes[1:]))[: len(sizes)]
            ports = self.inputs if native.get_tensor_mode(tensor) == trt.TensorIOMode.INPUT else self.outputs
            ports[tensor] = Port(library.dtype_of(native, tensor), shape)
        #: For each profile and input, its smallest, usual and largest shape.
        self.ranges = [
            {
                tensor: [tuple(shape) for shape in native.get_tensor_profile_shape(tensor, index)]
                for tensor in self.inputs
            }
            for index in range(native.num_optimization_profiles)
        ]
        self._settings = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if library.is_rtx:
            self._settings = settings = native.create_runtime_config()
            settings.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            # By default it swaps in faster kernels later, and a graph would have captured the slow ones.
            settings.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._kernels = settings.create_runtime_cache()
            settings.set_runtime_cache(self._kernels)

    def profiles(self, call: Call) -> list[Profile]:
        name, kind = max(call.takes.items(), key=lambda item: item[1].varies)
        return [
            Profile(*(Bucket(shape[kind.axis + 1] if kind.varies else 0, shape[0]) for shape in ranges[name]))
            for ranges in self.ranges
        ]

    def new_context(self, call: Call, bucket: Bucket, stream: Any) -> Any:
        """A context with no memory of its own, set to the bucket's shapes."""
        covering = [index for index, profile in enumerate(self.profiles(call)) if profile.clamp(bucket) == bucket]
        context = self._native.create_execution_context(self._settings)
        if context is None:
            raise EngineError(f'TensorRT can\'t prepare model "{self.name}": {self.library.complaint()}')
        if not (
            covering
            and context.set_optimization_profile_async(covering[0], stream.handle)
            and set_shapes(context, input_shapes(call, bucket))
        ):
            raise EngineError(f'model "{self.name}" can\'t run {bucket}: {self.library.complaint()}')
        return context

    def close(self) -> None:
        self._settings = self._kernels = self._native = None


def set_shapes(context: Any, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return all(context.set_input_shape(name, shape) for name, shape in shapes.items())


class PlanModel(Model):
    """A model that arrives already built."""

    def __init__(self, engine: Engine, version: str, spec: ModelSpec) -> None:
        self.engine = engine
        self.name, self.version, self.spec = engine.name, version, spec
        self.inputs = engine.inputs
        self.outputs = {name: port for name, port in engine.outputs.items() if port.shape}
        lengths = [
            ranges[name][-1][port.shape.index("length")]
            for ranges in engine.ranges
            for name, port in engine.inputs.items()
            if "length" in port.shape
        ]
        self.max_rows = spec.max_rows
        self.max_length = min(filter(None, (spec.max_length, max(lengths, default=None))), default=None)
