"""A loaded TensorRT engine, and its execution contexts. The device must be current for all of it."""

import hashlib
import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import numpy as np

from headrace.pipeline.engines.chain import Call
from headrace.pipeline.engines.engine import EngineError
from headrace.pipeline.engines.gpu.buckets import Bucket, Profile, input_shapes
from headrace.pipeline.engines.gpu.device import Device
from headrace.pipeline.engines.gpu.libraries import Library
from headrace.pipeline.engines.model import Model, Port, Run
from headrace.pipeline.engines.rewrites import needs_rewriting
from headrace.pipeline.engines.verdict import Feeding, Output
from headrace.pipeline.versions.sources import File
from headrace.schemas.columns import Array, ColumnType
from headrace.schemas.service.service_file import ModelSpec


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
            made[key] = self._new_context(covering[0], stream)
        context = made[key]
        if not set_shapes(context, input_shapes(call, bucket)):
            raise EngineError(f'model "{self.name}" can\'t run {bucket}: {self.library.complaint()}')
        return context

    def _new_context(self, profile: int, stream: Any) -> Any:
        context = self._native.create_execution_context(self._settings)
        with suppress(RuntimeError):
            if context and context.set_optimization_profile_async(profile, stream.handle):
                return context
        raise EngineError(f'TensorRT can\'t prepare model "{self.name}": {self.library.complaint()}')

    def run_once(self, inputs: Mapping[str, Array], cuda: Any) -> dict[str, Array]:
        """With memory and a context of its own, so it is slow. Raises `ValueError` for shapes that it can't run."""

        def covers(ranges: Mapping[str, list[tuple[int, ...]]]) -> bool:
            sizes = (zip(ranges[name][0], one.shape, ranges[name][-1], strict=True) for name, one in inputs.items())
            return all(least <= size <= most for own in sizes for least, size, most in own)

        if (index := next((at for at, ranges in enumerate(self.ranges) if covers(ranges)), None)) is None:
            raise ValueError("none of its profiles has these shapes")
        context = self._new_context(index, stream := cuda.Stream(flags=1))
        with ExitStack() as stack:

            def allocate(size: int) -> int:
                stack.callback((memory := cuda.mem_alloc(max(size, 1))).free)
                stack.callback(stream.synchronize)
                return int(memory)

            if not set_shapes(context, {name: one.shape for name, one in inputs.items()}):
                raise ValueError(self.library.complaint())
            context.set_device_memory(allocate(self.workspace_bytes), self.workspace_bytes)
            staged, addresses = {}, {}
            for name, port in (self.inputs | self.outputs).items():
                if min(shape := tuple(context.get_tensor_shape(name)), default=0) < 0:
                    raise ValueError(f'the shape of "{name}" depends on the data')
                staged[name] = cuda.pagelocked_empty(math.prod(shape), np.dtype(port.dtype)).reshape(shape)
                addresses[name] = allocate(staged[name].nbytes)
                context.set_tensor_address(name, addresses[name])
            for name, values in inputs.items():
                staged[name][...] = values
                cuda.memcpy_htod_async(addresses[name], staged[name], stream)
            if not context.execute_async_v3(stream.handle):
                raise ValueError(self.library.complaint())
            for name in self.outputs:
                cuda.memcpy_dtoh_async(staged[name], addresses[name], stream)
        return {name: np.array(staged[name]) for name in self.outputs}

    def close(self) -> None:
        self._settings = self._kernels = self._native = None


def set_shapes(context: Any, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return all(context.set_input_shape(name, shape) for name, shape in shapes.items())


class PlanModel(Model):
    """A model that arrives already built. It is examined on TensorRT, whose kernels differ from shape to shape."""

    def __init__(self, engine: Engine, device: Device, file: File, spec: ModelSpec) -> None:
        self.engine = engine
        self._device, self._path = device, file.path
        self.name, self.version, self.spec, self.noise = engine.name, file.version, spec, spec.tolerance
        if scalars := [name for name, port in engine.inputs.items() if not port.shape]:
            raise ValueError(f'its input "{scalars[0]}" has no dimension for rows; serve its ONNX file instead')
        # Its buckets are fitted to its profiles, whatever their batch sizes.
        self.inputs = {name: Port(port.dtype, (None, *port.shape[1:])) for name, port in engine.inputs.items()}
        self.outputs = engine.outputs
        self.least_rows = min(shapes[0][0] for ranges in engine.ranges for shapes in ranges.values())
        #: The shortest and the longest of each profile.
        self._lengths = [
            (ranges[name][0][axis := port.shape.index(None, 1)], ranges[name][-1][axis])
            for ranges in engine.ranges
            for name, port in engine.inputs.items()
            if None in port.shape[1:]
        ]
        built_for = max((longest for _, longest in self._lengths), default=None)
        self.max_length = min(filter(None, (spec.max_length, built_for)), default=None)

    @cached_property
    def digest(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def open(self) -> Run:
        def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
            rows = len(next(iter(inputs.values())))
            filled = np.arange(max(rows, self.least_rows)) % rows
            with self._device.current(), self._device.faults():
                made = self.engine.run_once({name: one[filled] for name, one in inputs.items()}, self._device.cuda)
            return {name: one[:rows] if one.shape[:1] == filled.shape else one for name, one in made.items()}

        return run

    def rewritten(self, feeding: Feeding, outputs: Mapping[str, Output]) -> "PlanModel":
        if needs_rewriting(feeding, outputs):
            raise ValueError("a plan's inputs and outputs must have rows first; serve its ONNX file instead")
        return self

    def nearest_length(self, length: int) -> int:
        nearest = (min(max(length, shortest), longest) for shortest, longest in self._lengths)
        return min(nearest, key=lambda one: abs(one - length), default=length)
