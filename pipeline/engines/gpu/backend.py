"""The TensorRT backend: one GPU, and the engines loaded onto it."""

import logging
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Self

from headrace.pipeline.engines.cache import Cache
from headrace.pipeline.engines.chain import Call, Chain
from headrace.pipeline.engines.engine import EngineError
from headrace.pipeline.engines.gpu.buckets import Bucket, derive_buckets, derive_profiles, fit_to
from headrace.pipeline.engines.gpu.builder import Builder
from headrace.pipeline.engines.gpu.device import Device
from headrace.pipeline.engines.gpu.engine import Engine, PlanModel
from headrace.pipeline.engines.gpu.libraries import Library
from headrace.pipeline.engines.gpu.program import SLOTS, GpuProgram
from headrace.pipeline.engines.gpu.runner import GpuRunner
from headrace.pipeline.versions.sources import File
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import ModelSpec

log = logging.getLogger(__name__)


class TensorRT:
    def __init__(self, service: Service, cache: Cache) -> None:
        self.library = library = Library()
        self.device = device = Device(service.file.worker.gpu)
        self._builder = Builder(library, device, cache)
        #: By their plan's file, and for a user's own, the time of its last change.
        self._engines: dict[tuple[Path, int], Engine] = {}
        with device.current():
            self._runtime = library.trt.Runtime(library.logger)
        log.info("using TensorRT", extra={"gpu": device.name, "library": f"{library.flavour} {library.version}"})

    def read_plan(self, name: str, spec: ModelSpec, file: File) -> PlanModel:
        if (key := (file.path, file.path.stat().st_mtime_ns)) not in self._engines:
            with self.device.current():
                self._engines[key] = self._load(name, file.path, file.path.read_bytes())
        return PlanModel(self._engines[key], self.device, file, spec)

    def load(self, chain: Chain) -> GpuProgram:
        buckets = derive_buckets(chain)
        for call in chain.calls:
            if isinstance(call.model, PlanModel):
                buckets = fit_to(call.model.engine.profiles(call.takes), buckets)
        with self.device.current(), self.device.faults():
            engines = {call: self._engine(call, buckets) for call in chain.calls}
            return GpuProgram(chain, engines, buckets, self.device, GpuRunner)

    def check_fit(self, programs: Sequence[GpuProgram], threads: int) -> None:
        free, total = self.device.memory()
        each = sum(program.device_bytes for program in programs)
        each += sum(engine.context_bytes for program in programs for engine in program.engines.values())
        if each * threads > free:
            raise EngineError(
                f"the service needs {_mib(each * threads)} of GPU memory beside its weights ({_mib(each)} for each "
                f"of {threads} threads), but {self.device.name} has {_mib(free)} free of {_mib(total)}; "
                "lower worker.threads, or a model's max_rows or max_length"
            )
        page_locked = sum(program.host_bytes for program in programs) * SLOTS * threads
        log.info("GPU memory", extra={"device": _mib(each * threads), "page_locked": _mib(page_locked)})

    def keep_only(self, engines: Container[Engine]) -> None:
        with self.device.current():
            for key in [key for key, engine in self._engines.items() if engine not in engines]:
                self._engines.pop(key).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.device.current():
            while self._engines:
                self._engines.popitem()[1].close()
            self._runtime = None

    def _engine(self, call: Call, buckets: Sequence[Bucket]) -> Engine:
        if isinstance(call.model, PlanModel):
            return call.model.engine
        entry = self._builder.entry(call, derive_profiles(call, buckets))
        if (key := (entry.path, 0)) not in self._engines:
            plan = entry.get()
            try:
                self._engines[key] = self._load(call.model.name, entry.path, plan)
            except EngineError as error:
                log.warning("rebuilding a cached plan", extra={"because": str(error)})
                self._engines[key] = self._load(call.model.name, entry.path, entry.get(refused=plan))
        return self._engines[key]

    def _load(self, name: str, path: Path, plan: bytes) -> Engine:
        native = self._runtime.deserialize_cuda_engine(plan)
        if native is None:
            free, _ = self.device.memory()
            raise EngineError(
                f"{self.library.flavour} {self.library.version} can't load {path} ({_mib(len(plan))}) on "
                f"{self.device.name} ({_mib(free)} free): {self.library.complaint()}"
            )
        return Engine(self.library, name, native)


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
