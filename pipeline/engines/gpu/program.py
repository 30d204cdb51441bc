"""A chain on the GPU: its engines, its buckets, and where each tensor lies in a thread's memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from headrace.pipeline.engines.chain import Call, Chain
from headrace.pipeline.engines.engine import EngineError, Runner
from headrace.pipeline.engines.gpu.buckets import Bucket
from headrace.pipeline.engines.gpu.device import Device
from headrace.pipeline.engines.gpu.engine import Engine

# Tensors need 256 bytes, and a workspace 512.
_ALIGNMENT = 512
#: Page-locked buffers a thread: one is filled or read while the GPU works from the other.
SLOTS = 2


class GpuProgram:
    slack = 4096

    def __init__(
        self,
        chain: Chain,
        engines: Mapping[Call, Engine],
        buckets: Sequence[Bucket],
        device: Device,
        runner: Callable[["GpuProgram", ExitStack], Runner],
    ) -> None:
        self._runner = runner
        self.chain = chain
        self.engines = engines
        self.buckets = buckets
        self.device = device
        #: Nodes of one stage take different streams.
        self.stream_of = {
            call: sum(other.stage == call.stage for other in chain.calls[:index]) * chain.parallel
            for index, call in enumerate(chain.calls)
        }
        #: The most bytes that each tensor takes, and each stream's workspace, under the stream's number.
        self.sizes: dict[str | int, int] = {
            ref: max(bucket.rows * chain.types[ref].row_bytes(bucket.length) for bucket in buckets)
            for ref in chain.inputs
        }
        stream = device.cuda.Stream(flags=1)
        contexts: dict[object, Any] = {}
        for call in chain.calls:
            engines[call].check_types(call)
            for bucket in {self.bucket_of(call, bucket) for bucket in buckets}:
                self._measure(call, bucket, engines[call].context_for(call, bucket, stream, contexts))
        stream.synchronize()
        self.device_offsets, self.device_bytes = self._lay_out(self.sizes)
        self.host_offsets, self.host_bytes = self._lay_out([*chain.inputs, *chain.outputs])

    @staticmethod
    def bucket_of(call: Call, bucket: Bucket) -> Bucket:
        """A node that reads nothing of varying length runs alike at every length."""
        return bucket if call.lengths else Bucket(0, bucket.rows)

    def capacity(self, length: int) -> tuple[int, int]:
        rounded = next(bucket.length for bucket in self.buckets if bucket.length >= length)
        rows = max(bucket.rows for bucket in self.buckets if bucket.length == rounded)
        return min(rows, self.chain.max_rows or rows), rounded if self.chain.padded else length

    def bucket_for(self, rows: int, length: int) -> Bucket:
        return next(bucket for bucket in self.buckets if bucket.length >= length and bucket.rows >= rows)

    def open(self, stack: ExitStack) -> Runner:
        return self._runner(self, stack)

    def _measure(self, call: Call, bucket: Bucket, context: Any) -> None:
        needs: dict[str | int, int] = {self.stream_of[call]: self.engines[call].workspace_bytes}
        for name, port in self.engines[call].outputs.items():
            shape = tuple(context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise EngineError(
                    f'the shape of "{name}" from model "{call.model.name}" depends on the data; '
                    "give the model backend: onnxruntime"
                )
            needs[f"{call.node}.{name}"] = math.prod(shape) * np.dtype(port.dtype).itemsize
        for key, size in needs.items():
            self.sizes[key] = max(self.sizes.get(key, 0), size)

    def _lay_out(self, keys: Iterable[str | int]) -> tuple[dict[str | int, int], int]:
        offsets, end = {}, 0
        for key in keys:
            offsets[key] = end
            end += (self.sizes[key] // _ALIGNMENT + 1) * _ALIGNMENT
        return offsets, end
