"""`headrace build`"""

import logging
import time
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from headrace.pipeline.engines.backends import Backends
from headrace.pipeline.engines.gpu.buckets import derive_buckets, derive_profiles
from headrace.pipeline.engines.gpu.builder import Builder
from headrace.pipeline.engines.gpu.device import Device
from headrace.pipeline.engines.gpu.libraries import Library, NoGpu
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.planning.plan import best_plans
from headrace.pipeline.versions.loader import Loader
from headrace.schemas.errors import HeadraceError
from headrace.schemas.service.service import Service
from headrace.worker.monitoring.logs import configure_logs


def build(file: Path, out: Path | None, sm: int | None, gpu: int | None) -> None:
    configure_logs(logging.WARNING)
    service = Service.from_file(file).with_worker(gpu=gpu, plan_cache=str(out.absolute()) if out else None)
    with ExitStack() as stack:
        loader = stack.enter_context(Loader(service, stack.enter_context(Backends(service, "tensorrt"))))
        chains = [chain for plan in best_plans(service.file.workflows, loader).values() for chain in plan.chains]
        calls = [
            (call, derive_buckets(chain))
            for chain in chains
            for call in chain.calls
            if chain.backend == "tensorrt" and isinstance(call.model, OnnxModel)
        ]
        if not calls:
            print("nothing to build: no ONNX model of this service runs on TensorRT")
            return
        library, target = Library(rtx_only=sm is not None), _device(service, stack) if sm is None else sm
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
        console = Console(stderr=True)
        bar = stack.enter_context(Progress(*columns, console=console, transient=True, disable=not console.is_terminal))
        task, label = bar.add_task(""), ""

        def report(phase: str, done: int, steps: int) -> None:
            bar.update(task, description=f"{label}: {phase}", completed=done, total=steps)

        builder = Builder(library, target, loader.backends.cache, report)
        for number, (call, buckets) in enumerate(calls, 1):
            label, start = f"[{number}/{len(calls)}] {call.node}", time.monotonic()
            report("reading the model", 0, 1)
            entry = builder.entry(call, derive_profiles(call, buckets))
            cached, size = entry.read() is not None, len(entry.get())
            if entry.read() is None:
                raise HeadraceError(f"can't write {entry.path}")
            how = "already built" if cached else f"built in {time.monotonic() - start:.1f} s"
            print(f"{label}: {entry.path} ({size / (1 << 20):.1f} MiB, {how})", flush=True)


def _device(service: Service, stack: ExitStack) -> Device:
    try:
        device = Device(service.file.worker.gpu)
    except NoGpu as error:
        raise NoGpu(f"{error}. With TensorRT-RTX, --sm 89 or the like builds without a GPU") from None
    stack.enter_context(device.current())
    return device
