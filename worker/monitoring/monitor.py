"""All that a worker shows of itself, in one place for the stages to report to."""

import asyncio
from collections import Counter
from http import HTTPStatus

import structlog
from prometheus_client import generate_latest

from headrace.pipeline.running.executor import Executor
from headrace.worker.monitoring.delivered import Delivered
from headrace.worker.monitoring.health import Health
from headrace.worker.monitoring.metrics import Metrics
from headrace.worker.monitoring.spans import Spans

log = structlog.get_logger(__name__)

_GPU_INTERVAL_S = 1
_REPORT_INTERVAL_S = 5


class Monitor:
    def __init__(self) -> None:
        self.health = Health()
        self.metrics = Metrics(lambda: self.health.status)
        self.spans: Spans | None = None
        self._failures: Counter[str] = Counter()

    def page(self, path: str) -> tuple[HTTPStatus, bytes]:
        """`/healthz`, `/readyz` or `/metrics`."""
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(self.metrics.registry)
        passes = not self.health.trouble if path == "/healthz" else self.health.status == "serving"
        return HTTPStatus.OK if passes else HTTPStatus.SERVICE_UNAVAILABLE, f"{self.health.status}\n".encode()

    def delivered(self, delivered: Delivered) -> None:
        for (_, code), count in delivered.errors.items():
            self._failures[code] += count
        self.metrics.delivered(delivered)
        if self.spans:
            self.spans.delivered(delivered)

    async def keep_logging_failures(self) -> None:
        while True:
            try:
                await asyncio.sleep(_REPORT_INTERVAL_S)
            finally:
                if self._failures:
                    log.warning("requests failed", **self._failures)
                    self._failures.clear()

    async def keep_probing_gpu(self, executor: Executor) -> None:
        """Raises `DeviceFault`, whether or not requests come."""
        while device := executor.backends.device:
            free, total = await asyncio.to_thread(device.memory)
            self.metrics.gpu_used.labels(str(device.index)).set(total - free)
            self.metrics.gpu_size.labels(str(device.index)).set(total)
            await asyncio.sleep(_GPU_INTERVAL_S)
