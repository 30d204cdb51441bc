"""One GPU, through the primary context that PyCUDA and TensorRT share."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from headrace.pipeline.engines.engine import DeviceFault, EngineError
from headrace.pipeline.engines.gpu.libraries import open_driver


@functools.cache
def _primary_context(cuda: Any, index: int) -> Any:
    """Kept for good: PyCUDA detaches a context that is collected, under whatever else in the process uses it."""
    return cuda.Device(index).retain_primary_context()


class Device:
    def __init__(self, index: int) -> None:
        self.cuda = cuda = open_driver()
        self.index = index
        with self.faults():
            if index >= (count := cuda.Device.count()):
                raise EngineError(f"there is no GPU {index}: {count} visible, numbered from 0")
            device = cuda.Device(index)
            self.name: str = device.name()
            major, minor = device.compute_capability()
            self.sm: int = major * 10 + minor
            self._context = _primary_context(cuda, index)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the GPU current on this thread. A context left pushed would abort the process at exit."""
        with self.faults():
            self._context.push()
        try:
            yield
        finally:
            with suppress(self.cuda.Error):
                self.cuda.Context.pop()

    @contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except self.cuda.Error as error:
            raise DeviceFault(f"GPU {self.index} failed: {error}") from error
