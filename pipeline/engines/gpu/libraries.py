"""TensorRT and PyCUDA, imported late. One code path serves TensorRT 10, 11 and RTX."""

import functools
import importlib
import logging
import re
from importlib.util import find_spec
from typing import Any

from headrace.pipeline.engines.engine import EngineError

log = logging.getLogger(__name__)

_FLAVOURS = ("tensorrt", "tensorrt_rtx")
_ABOUT_PRECISION = re.compile(r"fp16|float16|half|precision|overflow|underflow|subnormal|clamp|accuracy", re.IGNORECASE)
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BOOL": "bool",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
}


class NoGpu(EngineError):
    """There is no GPU, or no library to reach it with."""


def open_driver() -> Any:
    """`pycuda.driver`, initialised."""
    if not find_spec("pycuda"):
        raise NoGpu("PyCUDA is not installed; install Headrace's gpu extra")
    try:
        cuda = importlib.import_module("pycuda.driver")
    except ImportError as error:
        raise (NoGpu if "libcuda.so" in str(error) else EngineError)(f"PyCUDA can't load: {error}") from None
    try:
        cuda.init()
    except cuda.Error as error:
        absent = "no CUDA-capable device" in str(error) or "stub library" in str(error)
        raise (NoGpu if absent else EngineError)(f"CUDA can't start: {error}") from None
    return cuda


def why_no_gpu() -> str | None:
    """A GPU that is there but broken is an error, never a reason to fall back to the CPU."""
    try:
        _flavour()
        open_driver()
    except NoGpu as error:
        return str(error)
    return None


def _flavour(choices: tuple[str, ...] = _FLAVOURS) -> str:
    for name in choices:
        if find_spec(name):
            return name
    extra = "gpu" if "tensorrt" in choices else "rtx"
    raise NoGpu(f"TensorRT is not installed; install Headrace's {extra} extra")


class Library:
    """TensorRT's module, and a logger that keeps the errors which its calls report only there."""

    def __init__(self, rtx_only: bool = False) -> None:
        self.flavour = _flavour(("tensorrt_rtx",) if rtx_only else _FLAVOURS)
        self.is_rtx = self.flavour == "tensorrt_rtx"
        try:
            self.trt: Any = importlib.import_module(self.flavour)
        except ImportError as error:
            raise EngineError(f"{self.flavour} can't load: {error}") from None
        self.version: str = self.trt.__version__
        # TensorRT keeps the first logger that it is given for the whole process, without keeping it alive.
        self.logger = _logger(self.trt)

    def complaint(self) -> str:
        """The errors logged since the last call."""
        errors, self.logger.errors = self.logger.errors, []
        return "; ".join(dict.fromkeys(errors)) or "TensorRT gave no reason"

    def dtype_of(self, engine: Any, tensor: str) -> str:
        name = engine.get_tensor_dtype(tensor).name
        if name not in _DTYPES:
            raise EngineError(f'the tensor "{tensor}" is {name}, which numpy lacks; cast it inside the model')
        return _DTYPES[name]


@functools.cache
def _logger(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity.name in ("INTERNAL_ERROR", "ERROR"):
                self.errors = [*self.errors[-3:], message.strip()]
            elif severity.name == "WARNING":
                level = logging.WARNING if _ABOUT_PRECISION.search(message) else logging.DEBUG
                log.log(level, "TensorRT warns", extra={"warning": message.strip()})

    return Logger()
