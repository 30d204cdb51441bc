"""ONNX to a TensorRT plan."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headrace.pipeline.engines.cache import Cache, Entry
from headrace.pipeline.engines.chain import Call
from headrace.pipeline.engines.engine import EngineError
from headrace.pipeline.engines.fp16.judging import Half, in_half_precision
from headrace.pipeline.engines.gpu.buckets import Profile, input_shapes
from headrace.pipeline.engines.gpu.device import Device
from headrace.pipeline.engines.gpu.libraries import Library
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.schemas.errors import ServiceError

log = logging.getLogger(__name__)

#: Told of each phase of a build: its name, the steps done and the steps in all.
Progress = Callable[[str, int, int], None]

# Part of every plan's key. Raise it when a change here changes what is built.
_RECIPE = 2


class Builder:
    """Builds for a device, which must be current, or with TensorRT-RTX for a compute capability alone."""

    def __init__(self, library: Library, target: Device | int, cache: Cache, progress: Progress | None = None) -> None:
        self._library = library
        self._cache = cache
        self._progress = progress
        self._capability = "CURRENT" if isinstance(target, Device) else f"SM{target}"
        sm = target.sm if isinstance(target, Device) else target
        # A TensorRT plan is tuned to one model of card. TensorRT-RTX compiles its kernels when it loads one.
        self._gpu = f"{target.name} sm{sm}" if isinstance(target, Device) and not library.is_rtx else f"sm{sm}"
        if library.is_rtx and not hasattr(library.trt.ComputeCapability, self._capability):
            known = ", ".join(name[2:] for name in dir(library.trt.ComputeCapability) if name.startswith("SM"))
            raise ServiceError(f"TensorRT-RTX can't build for --sm {target}; choose from {known}")

    def entry(self, call: Call, profiles: Sequence[Profile]) -> Entry:
        model = call.model
        assert isinstance(model, OnnxModel)
        shapes = [[input_shapes(call, bucket) for bucket in profile] for profile in profiles]
        key = [_RECIPE, model.digest, self._library.flavour, self._library.version, self._gpu]
        key += [model.spec.precision, call.half and call.half.nodes, shapes]
        return self._cache.entry(model.name, key, lambda: self._build(model, call.half, shapes))

    def _build(self, model: OnnxModel, half: Half | None, profiles: list[list[dict[str, tuple[int, ...]]]]) -> bytes:
        library, trt, start = self._library, self._library.trt, time.monotonic()
        log.info("building an engine", extra={"model": model.name, "gpu": self._gpu})
        builder = trt.Builder(library.logger)
        # TensorRT 11 has no precision flags: types come from the graph.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, library.logger)
        # The parser owns the weights, and may point into `content`: both must outlive the build.
        content = in_half_precision(model, half) if half else model.content
        if isinstance(content, Path):
            parsed = parser.parse_from_file(str(content))
        else:
            # It looks for weight files beside the path that it is given.
            parsed = parser.parse(content, model.folder and str(model.folder / "model.onnx"))
        if not parsed:
            library.complaint()
            raise EngineError(_refusal(model, parser))
        config = builder.create_builder_config()
        if model.spec.precision == "fp32":
            config.clear_flag(trt.BuilderFlag.TF32)
        if library.is_rtx:
            # Not REQUIRE_USER_ALLOCATION: with dynamic shapes, 1.4 then crashes on the first run.
            config.num_compute_capabilities = 1
            if not config.set_compute_capability(getattr(trt.ComputeCapability, self._capability), 0):
                raise EngineError(f"TensorRT-RTX does not support this GPU ({self._gpu}): {library.complaint()}")
        for smallest, usual, largest in profiles:
            profile = builder.create_optimization_profile()
            for name in smallest:
                profile.set_shape(name, smallest[name], usual[name], largest[name])
            config.add_optimization_profile(profile)
        if self._progress:
            config.progress_monitor = monitor = _monitor(trt, self._progress)  # noqa: F841  (kept alive)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            hint = ". If it can't take very short rows, set its min_length" if len(profiles) > 1 else ""
            raise EngineError(
                f'TensorRT can\'t build model "{model.name}" for {self._gpu}: {library.complaint()}{hint}'
            )
        log.info("built an engine", extra={"model": model.name, "seconds": round(time.monotonic() - start, 1)})
        return bytes(plan)


def _refusal(model: OnnxModel, parser: Any) -> str:
    reasons: dict[str, str] = {}
    for error in map(parser.get_error, range(parser.num_errors)):
        reasons.setdefault(error.node_operator(), error.desc().strip())
    # An operator that TensorRT lacks is looked up as a plugin, so its own words mislead.
    problems = [
        f"the operator {operator} is not supported" + ("" if "lugin" in reason else f" as used ({reason})")
        if operator
        else reason
        for operator, reason in reasons.items()
    ]
    return f'TensorRT can\'t run model "{model.name}": {"; ".join(problems)}. Give it backend: onnxruntime'


def _monitor(trt: Any, report: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name] = num_steps
            report(phase_name, 0, num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            report(phase_name, step + 1, self.steps[phase_name])
            return True

        def phase_finish(self, phase_name: str) -> None:
            report(phase_name, self.steps[phase_name], self.steps[phase_name])

    return Monitor()
