"""Which backend runs each model."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Literal, Self, TypeAlias, get_args

from headrace.pipeline.engines import verify
from headrace.pipeline.engines.cache import Cache
from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.engine import Backend, Program
from headrace.pipeline.engines.gpu.backend import TensorRT
from headrace.pipeline.engines.gpu.device import Device
from headrace.pipeline.engines.gpu.engine import PlanModel
from headrace.pipeline.engines.gpu.libraries import why_no_gpu
from headrace.pipeline.engines.gpu.program import GpuProgram
from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.engines.onnx_runtime import OnnxRuntime
from headrace.pipeline.versions.sources import File
from headrace.schemas.errors import ServiceError, suggest
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import BackendName, ModelSpec

BackendChoice: TypeAlias = Literal["auto", "tensorrt", "onnxruntime"]

log = logging.getLogger(__name__)


class Backends:
    """The GPU is opened only when a chain is loaded onto it, or a plan read."""

    def __init__(self, service: Service, choice: BackendChoice, judges_fp16: bool = False) -> None:
        """With `judges_fp16`, it does so even for models that it would run on the CPU."""
        if choice not in get_args(BackendChoice):
            raise ServiceError(f'no backend "{choice}"; {suggest(choice, get_args(BackendChoice))}')
        self._service = service
        self._judges_fp16 = judges_fp16
        self._said: set[tuple[str, ...]] = set()
        self.cache = Cache.of(service)
        self._stack = ExitStack()
        self.cpu = self._stack.enter_context(OnnxRuntime())
        self._named: dict[BackendName, Callable[[], Backend]]
        self._named = {"onnxruntime": lambda: self.cpu, "tensorrt": lambda: self.gpu}
        #: Why `auto` did not take TensorRT.
        self.reason = why_no_gpu() if choice == "auto" else None
        self.default: BackendName = "onnxruntime" if self.reason or choice == "onnxruntime" else "tensorrt"
        if self.reason:
            log.info("using ONNX Runtime on the CPU", extra={"because": self.reason})

    @cached_property
    def gpu(self) -> TensorRT:
        return self._stack.enter_context(TensorRT(self._service, self.cache))

    @property
    def device(self) -> Device | None:
        """The GPU, if it has been opened."""
        return self.gpu.device if "gpu" in vars(self) else None

    def place(self, model: Model) -> BackendName:
        if not isinstance(model, OnnxModel):
            return "tensorrt"
        if model.needs_cpu and not model.spec.backend and self.default == "tensorrt":
            self._say_once("using ONNX Runtime on the CPU", model, because=model.needs_cpu)
            return "onnxruntime"
        return model.spec.backend or self.default

    def wants_half(self, model: Model) -> bool:
        if model.spec.precision != "fp16" or model.spec.backend == "onnxruntime" or model.needs_cpu:
            return False
        return self._judges_fp16 or self.place(model) == "tensorrt"

    def read_plan(self, name: str, spec: ModelSpec, file: File) -> Model:
        if spec.backend == "onnxruntime" or spec.precision:
            raise ValueError("a plan runs only on TensorRT, in the precision that it was built with")
        return self.gpu.read_plan(name, spec, file)

    def load(self, chain: Chain) -> Program:
        return self._named[chain.backend]().load(chain)

    def prepare(self, chains: Sequence[Chain], threads: int) -> dict[Chain, Program]:
        """Load chains, each listed once for each pool that runs it.

        Those on the GPU must fit it, and agree with ONNX Runtime."""
        for call, way, because in (slower for chain in chains for slower in chain.slower_ways()):
            self._say_once("a model runs in a slower way", call.model, way=way, because=because)
        programs = {chain: self.load(chain) for chain in dict.fromkeys(chains)}
        on_gpu = [program for program in map(programs.get, chains) if isinstance(program, GpuProgram)]
        if on_gpu:
            self.gpu.check_fit(on_gpu, threads)
        for program in dict.fromkeys(on_gpu):
            verify.require_agreement(program)
        return programs

    def keep_only(self, programs: Iterable[Program], models: Iterable[Model]) -> None:
        """Unload the GPU's other engines. ONNX Runtime's sessions go by themselves."""
        if self.device:
            loaded = {engine for one in programs if isinstance(one, GpuProgram) for engine in one.engines.values()}
            self.gpu.keep_only(loaded | {model.engine for model in models if isinstance(model, PlanModel)})

    def _say_once(self, event: str, model: Model, **facts: str) -> None:
        if (said := (event, model.name, model.version, *facts.values())) not in self._said:
            self._said.add(said)
            log.info(event, extra={"model": model.name, "version": model.version, **facts})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
