"""CUDA graphs, through cuda-bindings: PyCUDA has no API for them."""

import importlib
from collections.abc import Callable
from typing import Any, Self

from headrace.pipeline.engines.engine import DeviceFault, EngineError


class Graph:
    """Work that was queued once and is replayed with the same shapes and addresses."""

    def __init__(self, driver: Any, executable: Any, stream: Any) -> None:
        self._driver = driver
        self._executable = executable
        self._stream = stream

    @classmethod
    def capture(cls, stream: Any, enqueue: Callable[[], bool]) -> Self | None:
        """None where the work can't be captured. It must have run once without capture."""
        try:
            driver = importlib.import_module("cuda.bindings.driver")
        except ImportError:
            raise EngineError("cuda-bindings is not installed; install Headrace's gpu extra") from None
        handle = driver.CUstream(stream.handle)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        if driver.cuStreamBeginCapture(handle, mode)[0]:
            return None
        try:
            queued = enqueue()
        finally:
            failed, graph = driver.cuStreamEndCapture(handle)
        if failed:
            return None
        failed, executable = driver.cuGraphInstantiate(graph, 0) if queued else (True, None)
        driver.cuGraphDestroy(graph)
        return None if failed else cls(driver, executable, handle)

    def launch(self) -> None:
        if status := self._driver.cuGraphLaunch(self._executable, self._stream)[0]:
            raise DeviceFault(f"the GPU failed to launch a graph: {status.name}")

    def close(self) -> None:
        self._driver.cuGraphExecDestroy(self._executable)
