"""What running a batch gave."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.schemas.columns import Column, Indices, concatenate
from headrace.schemas.errors import Failure
from headrace.schemas.timings import OpTiming


class Callers(NamedTuple):
    """What the executor needs to know of the requests that a batch's rows came from."""

    #: The rows of each request that asked for a trace.
    traced: Sequence[range] = ()
    #: Requests for each row.
    per_row: float = 1


@dataclass
class Outcome:
    """`columns` hold the plan's outputs for `rows`, the rows that are not in `failures`."""

    rows: Indices
    columns: dict[str, Column] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    ops: list[OpTiming] = field(default_factory=list)
    took_ns: int = 0
    #: For each traced span of rows, by its start, each node's summary.
    summaries: dict[int, dict[str, Any]] = field(default_factory=dict)
    #: The most that one async op brought in.
    fetched_bytes: int = 0
    #: By row, the tables that were down, and for which it got defaults.
    defaults: dict[int, set[str]] = field(default_factory=dict)
    cache_hits: int = 0
    #: By row, what an op gave for it, where that differs between rows. `columns` then hold one form for them all.
    forms: dict[int, set[str]] = field(default_factory=dict)

    def alike(self, owners: Indices, requests: int) -> list[Indices]:
        """The requests, grouped by their rows' forms. `owners` has each row's request."""
        own: list[frozenset[str]] = [frozenset()] * requests
        for row, forms in self.forms.items():
            own[owners[row]] |= forms
        groups: dict[frozenset[str], list[int]] = {}
        for request, key in enumerate(own):
            groups.setdefault(key, []).append(request)
        return list(map(np.array, groups.values()))


def rejoin(outcomes: Sequence[Outcome], slices: Sequence[range]) -> Outcome:
    """Those of one request that was cut into slices. Any failure fails it all."""
    if len(outcomes) == 1:
        return outcomes[0]
    whole = Outcome(np.arange(0), summaries=outcomes[0].summaries if outcomes else {})
    for outcome, span in zip(outcomes, slices, strict=True):
        whole.failures |= {span.start + row: failure for row, failure in outcome.failures.items()}
        whole.defaults |= {span.start + row: tables for row, tables in outcome.defaults.items()}
        whole.cache_hits += outcome.cache_hits
        whole.fetched_bytes += outcome.fetched_bytes
        whole.ops += outcome.ops
        whole.took_ns += outcome.took_ns
    if outcomes and not whole.failures:
        try:
            whole.columns = {name: concatenate([one.columns[name] for one in outcomes]) for name in outcomes[0].columns}
            whole.rows = np.arange(slices[-1].stop)
        except (ValueError, AttributeError):
            whole.failures[0] = Failure("op_failed", "the type of an output depends on which rows share a batch")
    return whole
