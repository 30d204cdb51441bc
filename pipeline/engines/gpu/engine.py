"""A loaded TensorRT engine, and its execution contexts. The device must be current for all of it."""

from collections.abc import Mapping
from typing import Any

from headrace.pipeline.engines.chain import Call
from headrace.pipeline.engines.engine import EngineError
from headrace.pipeline.engines.gpu.buckets import Bucket, Profile, input_shapes
from headrace.pipeline.engines.gpu.device import Device
from headrace.pipeline.engines.gpu.libraries import Library
from headrace.pipeline.engines.model import Model, Port, Shapes, Trials
from headrace.schemas.columns import ColumnType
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
            shape = tuple(None if size == -1 else size for size in sizes)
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
        #: Enough for any shape in any profile.
        self.workspace_bytes: int = native.device_memory_size_v2
        # TensorRT wants a context for each graph. But a TensorRT-RTX context takes a dozen threads and a workspace
        # of its own, so there the buckets of a profile share one. Its graphs replay correctly after a change of
        # shape, which NVIDIA does not promise; the check at start replays the first one captured.
        self._shares_contexts = library.is_rtx
        #: About what one thread's contexts allocate by themselves.
        self.context_bytes = len(self.ranges) * self.workspace_bytes if library.is_rtx else 0
        self._settings = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if library.is_rtx:
            self._settings = settings = native.create_runtime_config()
            settings.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            # By default it swaps in faster kernels at some later time, and warm-up would not be the end of it.
            settings.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._kernels = settings.create_runtime_cache()
            settings.set_runtime_cache(self._kernels)

    def check_types(self, call: Call) -> None:
        """TensorRT's parser narrows some types, such as float64, without a word."""
        for name, kind in {**call.takes, **call.gives}.items():
            if (dtype := (self.inputs | self.outputs)[name].dtype) != kind.dtype:
                raise EngineError(
                    f'TensorRT treats "{name}" of model "{self.name}" as {dtype}, not {kind.dtype}; '
                    "export it so, or give the model backend: onnxruntime"
                )

    def profiles(self, takes: Mapping[str, ColumnType]) -> list[Profile]:
        name, kind = max(takes.items(), key=lambda item: item[1].varies)
        return [
            Profile(*(Bucket(shape[kind.axis + 1] if kind.varies else 0, shape[0]) for shape in ranges[name]))
            for ranges in self.ranges
        ]

    def context_for(self, call: Call, bucket: Bucket, stream: Any, made: dict[object, Any]) -> Any:
        """A context set to the bucket's shapes. `made` holds those of earlier calls that may be used again."""
        covering = [index for index, profile in enumerate(self.profiles(call.takes)) if profile.clamp(bucket) == bucket]
        if not covering:
            raise EngineError(f'no profile of model "{self.name}" covers {bucket}')
        key = (call, covering[0] if self._shares_contexts else bucket)
        if key not in made:
            made[key] = self._native.create_execution_context(self._settings)
            try:
                ready = made[key] and made[key].set_optimization_profile_async(covering[0], stream.handle)
            except RuntimeError:
                ready = False
            if not ready:
                raise EngineError(f'TensorRT can\'t prepare model "{self.name}": {self.library.complaint()}')
        context = made[key]
        if not set_shapes(context, input_shapes(call, bucket)):
            raise EngineError(f'model "{self.name}" can\'t run {bucket}: {self.library.complaint()}')
        return context

    def trial(self, inputs: Shapes) -> Shapes:
        """The shapes of the outputs, under the first profile."""
        context = self._native.create_execution_context(self._settings)
        if context is None or not set_shapes(context, inputs):
            raise ValueError(self.library.complaint())
        return {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}

    def close(self) -> None:
        self._settings = self._kernels = self._native = None


def set_shapes(context: Any, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return all(context.set_input_shape(name, shape) for name, shape in shapes.items())


class PlanModel(Model):
    """A model that arrives already built."""

    def __init__(self, engine: Engine, device: Device, version: str, spec: ModelSpec) -> None:
        self.engine = engine
        self._device = device
        self.name, self.version, self.spec = engine.name, version, spec
        self.inputs = engine.inputs
        self.outputs = {name: port for name, port in engine.outputs.items() if port.shape}
        lengths = [
            ranges[name][-1][port.shape.index(None, 1)]
            for ranges in engine.ranges
            for name, port in engine.inputs.items()
            if None in port.shape[1:]
        ]
        self.max_rows = spec.max_rows
        self.max_length = min(filter(None, (spec.max_length, max(lengths, default=None))), default=None)

    def trial_sizes(self, takes: Mapping[str, ColumnType]) -> list[Trials]:
        _, usual, largest = profile = self.engine.profiles(takes)[0]
        smaller = profile.clamp(Bucket(usual.length // 2, 1))
        return [((smaller.rows, smaller.length), (largest.rows, largest.length))]

    def trial(self, inputs: Shapes) -> Shapes:
        with self._device.current():
            return self.engine.trial(inputs)
