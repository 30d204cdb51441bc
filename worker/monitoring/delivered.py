"""What metrics and spans are told of a run whose results the broker has stored."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from headrace.worker.answering.route import Answered
from headrace.worker.answering.variant import Part
from headrace.worker.batching import Run


@dataclass
class Passage:
    endpoint: str
    batch: Answered
    run: Run
    #: The run's places in the batch.
    indices: range
    #: When the batch's oldest request was fetched.
    oldest_ns: int
    answered_ns: int
    stored_ns: int

    def admitted_ns(self, part: Part) -> int:
        """A part that was refused during a pause has no timings, and waited until its answer."""
        return self.oldest_ns + part.timings[0].queue_ns if part.timings else self.answered_ns

    @cached_property
    def errors(self) -> Counter[tuple[str, str]]:
        """By variant and code."""
        batch, indices = self.batch, self.indices
        only = batch.parts[0] if len(batch.parts) == 1 else None
        failures = batch.failures.items()
        return Counter(((only or batch.locate(at)[0]).variant, one.code) for at, one in failures if at in indices)
