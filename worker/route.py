"""One variant of one endpoint: its waiting requests, and their way from records to results."""

import asyncio
import time
from dataclasses import dataclass

import numpy as np

from headrace.pipeline.executor import Executor
from headrace.pipeline.lane import Outcome
from headrace.schemas.errors import Failure
from headrace.schemas.requests import RequestDecoder, Requests
from headrace.schemas.results import Answers, ResultEncoder
from headrace.schemas.service import Endpoint, Service, Variant
from headrace.schemas.timings import Timings, stage_timings
from headrace.worker.batching import Backlog, Run


@dataclass
class Answered:
    """A batch that is ready to publish. Its lists are indexed by request."""

    route: "Route"
    requests: Requests
    results: list[bytes]
    timings: Timings

    def fail(self, index: int, failure: Failure) -> bytes:
        """Replace a request's result with an error."""
        self.requests.failures[index] = failure
        return self.route.encoder.error(self.requests, index, failure)


class Route:
    def __init__(self, service: Service, endpoint: Endpoint, variant: Variant, executor: Executor, worker: str) -> None:
        self.endpoint = endpoint
        self.variant = variant
        self.backlog = Backlog(variant.batch)
        workflow = service.workflow(variant.workflow)
        self.encoder = ResultEncoder(workflow.outputs, variant.name, executor.plans[variant.workflow].models)
        self._decoder = RequestDecoder(workflow, variant.name)
        self._executor = executor
        self._origin = (service.name, endpoint.name, variant.name, variant.workflow, worker)

    async def answer(self, batch: str, runs: list[Run]) -> Answered:
        """Decode, run and encode."""
        admitted = time.time_ns()
        values = [record.value for run in runs for record in run.records]
        requests = self._decoder.decode(values, lambda: _positions(runs), admitted / 1e6)
        rows = len(requests.owners)
        outcome = Outcome(np.arange(0))
        if rows:
            outcome = await asyncio.wrap_future(self._executor.submit(self.variant.workflow, requests.columns, rows))
        requests.columns = {}
        queue_ns = admitted - min(run.fetched_ns for run in runs)
        timings = Timings(batch, *self._origin, requests.ids, rows, queue_ns, stage_timings(outcome.ops), outcome.ops)
        results = self.encoder.encode(requests, Answers(outcome.columns, outcome.rows, outcome.failures, timings))
        self.backlog.observe(len(values), sum(run.bytes for run in runs), sum(map(len, results)), outcome.took_ns)
        return Answered(self, requests, results, timings)


def _positions(runs: list[Run]) -> list[str]:
    prefixes = [f"{run.partition.topic}:{run.partition.partition}:" for run in runs]
    return [f"{prefix}{record.offset}" for prefix, run in zip(prefixes, runs, strict=True) for record in run.records]
