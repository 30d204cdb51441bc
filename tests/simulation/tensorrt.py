"""TensorRT's interface, simulated. A plan is an ONNX graph with its profiles. `kernels` runs it."""

import base64
import functools
import json
import threading
from enum import Enum, IntEnum
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import onnx

from tests.simulation import kernels
from tests.simulation.machine import Machine
from tests.support.waiting import wait_until

#: What only TensorRT-RTX has. The other flavour's objects refuse these.
RTX_ONLY = {
    *("ComputeCapability", "DynamicShapesKernelSpecializationStrategy"),
    *("IRuntimeConfig", "IRuntimeCache", "create_runtime_config"),
    *("num_compute_capabilities", "set_compute_capability"),
}
_UNSUPPORTED = {"DynamicQuantizeLinear", "MatMulInteger", "Det", "TreeEnsembleRegressor"}
_TYPES = {1: "FLOAT", 2: "UINT8", 3: "INT8", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF"}

DataType = Enum("DataType", list(_TYPES.values()))
TensorIOMode = Enum("TensorIOMode", ["INPUT", "OUTPUT"])
BuilderFlag = Enum("BuilderFlag", ["TF32"])
ComputeCapability = Enum("ComputeCapability", ["CURRENT", "SM89"])
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", ["STRONGLY_TYPED"])
ExecutionContextAllocationStrategy = Enum("ExecutionContextAllocationStrategy", ["USER_MANAGED"])
DynamicShapesKernelSpecializationStrategy = Enum("DynamicShapesKernelSpecializationStrategy", ["EAGER"])


class ILogger:
    Severity = Enum("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING"])
    _flavour = None

    def log(self, severity, msg):
        raise NotImplementedError


class IProgressMonitor:
    def phase_start(self, phase_name, parent_phase, num_steps): ...
    def step_complete(self, phase_name, step): ...
    def phase_finish(self, phase_name): ...


class _Object:
    def __init__(self, logger):
        self._logger = logger

    def __setattr__(self, name, value):
        assert name.startswith("_") or hasattr(self, name), f"TensorRT has no {name}"
        super().__setattr__(name, value)

    def __getattribute__(self, name):
        assert name not in RTX_ONLY or self._logger._flavour == "tensorrt_rtx", f"only TensorRT-RTX has {name}"
        return super().__getattribute__(name)

    def _refuse(self, reason, result=False):
        self._logger.log(ILogger.Severity.ERROR, reason)
        return result


class INetworkDefinition(_Object):
    _model = None


class IOptimizationProfile(_Object):
    def set_shape(self, input, min, opt, max):
        assert all(0 < low <= usual <= high for low, usual, high in zip(min, opt, max, strict=True))
        self._ranges[input] = [min, opt, max]


class IBuilderConfig(_Object):
    num_compute_capabilities = 0
    progress_monitor = None

    def clear_flag(self, flag): ...

    def set_compute_capability(self, compute_capability, index):
        return index < self.num_compute_capabilities

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._ranges)


class ParserError(_Object):
    def node_operator(self):
        return self._operator

    def desc(self):
        return "Plugin not found"


class OnnxParser(_Object):
    def __init__(self, network, logger):
        super().__init__(logger)
        self._network, self._unsupported = network, []

    def parse(self, model, path=None):
        self._network._model = proto = onnx.load_from_string(model)
        if path:
            onnx.load_external_data_for_model(proto, str(Path(path).parent))
        onnx.checker.check_model(proto)
        self._unsupported = [node.op_type for node in proto.graph.node if node.op_type in _UNSUPPORTED]
        return not self._unsupported

    def parse_from_file(self, model):
        return self.parse(onnx.load(model).SerializeToString())

    @property
    def num_errors(self):
        return len(self._unsupported)

    def get_error(self, index):
        error = ParserError(self._logger)
        error._operator = self._unsupported[index]
        return error


class Builder(_Object):
    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition(self._logger)

    def create_builder_config(self):
        config = IBuilderConfig(self._logger)
        config._profiles = []
        return config

    def create_optimization_profile(self):
        profile = IOptimizationProfile(self._logger)
        profile._ranges = {}
        return profile

    def build_serialized_network(self, network, config):
        kernels.current.note("build")
        if (gate := Machine.current and Machine.current.build_gate) and Path(gate).exists():
            Path(gate).write_text("building")
            wait_until(lambda: not Path(gate).exists(), "the build's gate", timeout=300)
        if monitor := config.progress_monitor:
            monitor.phase_start("Building", None, 1)
            monitor.step_complete("Building", 0)
            monitor.phase_finish("Building")
        graph = base64.b64encode(network._model.SerializeToString()).decode()
        return json.dumps({"graph": graph, "profiles": config._profiles}).encode()


class Runtime(_Object):
    def deserialize_cuda_engine(self, serialized_engine):
        kernels.current.note("deserialize")
        try:
            plan = json.loads(serialized_engine)
        except ValueError:
            return self._refuse("Serialization assertion failed: the magic tag does not match", None)
        return ICudaEngine(self._logger, onnx.load_from_string(base64.b64decode(plan["graph"])), plan["profiles"])


class IRuntimeCache:
    pass


class IRuntimeConfig(_Object):
    dynamic_shapes_kernel_specialization_strategy = None
    _strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        return True


class ICudaEngine(_Object):
    def __init__(self, logger, model, profiles):
        super().__init__(logger)
        self._profiles, self._graph = profiles, kernels.Graph(model)
        self._tensors = {info.name: info.type.tensor_type for info in (*model.graph.input, *model.graph.output)}
        kernels.current.track(self)

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    @property
    def num_optimization_profiles(self):
        return len(self._profiles)

    @property
    def device_memory_size_v2(self):
        return 1000 * max(largest[0] for profile in self._profiles for *_, largest in profile.values())

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def is_shape_inference_io(self, name):
        return False

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._profiles[0] else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DataType[_TYPES.get(self._tensors[name].elem_type, "FLOAT")]  # It narrows float64.

    def get_tensor_shape(self, name):
        return [dim.dim_value or -1 for dim in self._tensors[name].shape.dim]

    def get_tensor_profile_shape(self, name, profile_index):
        return self._profiles[profile_index][name]

    def create_runtime_config(self):
        return IRuntimeConfig(self._logger)

    def create_execution_context(self, strategy):
        kernels.current.note("create_execution_context")
        assert getattr(strategy, "_strategy", strategy) is ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class IExecutionContext(_Object):
    def __init__(self, engine):
        super().__init__(engine._logger)
        self._engine, self._profile, self._thread = engine, engine._profiles[0], threading.get_ident()
        self._shapes, self._addresses, self._workspace = {}, {}, (0, 0)
        #: Raised by each change of state, which leaves a graph captured before it undefined.
        self._version = 0
        self._has_run = False
        kernels.current.track(self)

    def _change(self):
        kernels.current.require(threading.get_ident() == self._thread, "an execution context on the wrong thread")
        self._version += 1

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._change()
        self._profile, self._shapes = self._engine._profiles[profile_index], {}
        kernels.current.touch(stream_handle)
        return True

    def set_input_shape(self, name, shape):
        self._change()
        smallest, _, largest = self._profile[name]
        if not all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True)):
            return self._refuse(f"{name}: {shape} is outside the profile")
        self._shapes[name] = tuple(shape)
        return True

    def get_tensor_shape(self, name):
        return self._engine._graph.shapes(self._shapes)[name]

    def set_device_memory(self, memory, size):
        self._change()
        kernels.current.require(memory % 512 == 0, "a misaligned workspace")
        self._workspace = memory, size

    def set_tensor_address(self, name, memory):
        self._change()
        kernels.current.require(memory % 256 == 0, "a misaligned tensor")
        self._addresses[name] = memory
        return name in self._engine._tensors

    def execute_async_v3(self, stream_handle):
        kernels.current.require(threading.get_ident() == self._thread, "an execution context on the wrong thread")
        if self._addresses.keys() != self._engine._tensors.keys() or self._shapes.keys() != self._profile.keys():
            return self._refuse("a tensor has no address or no shape")
        if self._workspace[1] < self._engine.device_memory_size_v2:
            return self._refuse("the workspace is too small")
        queued = kernels.current.enqueue(self, stream_handle)
        self._has_run = True
        return queued or self._refuse("the engine could not be queued")


@functools.cache
def module(flavour):
    made = ModuleType(flavour)
    made.__spec__, made.__version__ = ModuleSpec(flavour, None), "0.0.simulated"
    for name, value in globals().items():
        is_api = isinstance(value, type) and value.__module__ == __name__ and not name.startswith("_")
        if is_api and (flavour == "tensorrt_rtx" or name not in RTX_ONLY):
            setattr(made, name, value)
    made.ILogger = type("ILogger", (ILogger,), {"_flavour": flavour})
    return made
