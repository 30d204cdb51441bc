"""What metrics and spans are told of a run whose results the broker has stored."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from headrace.worker.answering.batch import AnsweredBatch, Part
from headrace.worker.batching import Run


@dataclass
class Delivered:
    batch: AnsweredBatch
    run: Run
    #: The run's places in the batch.
    indices: range
    answered_ns: int
    stored_ns: int

    @property
    def endpoint(self) -> str:
        return self.batch.workload.endpoint.name

    def admitted_ns(self, part: Part) -> int:
        """A part that was refused during a pause has no timings, and waited until its answer."""
        return self.batch.fetched_ns + part.timings[0].queue_ns if part.timings else self.answered_ns

    @cached_property
    def errors(self) -> Counter[tuple[str, str]]:
        """By variant and code."""
        batch, indices = self.batch, self.indices
        only = batch.parts[0] if len(batch.parts) == 1 else None
        failures = batch.failures.items()
        return Counter(((only or batch.locate(at)[0]).variant, one.code) for at, one in failures if at in indices)
