"""A chain: engine nodes that run together on each piece, keeping their tensors on the backend."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from headrace.pipeline.engines.examination.ids import open_id_check
from headrace.pipeline.engines.fp16.judging import Half
from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.verdict import Output, Side, Verdict
from headrace.schemas.columns import Array, ColumnType
from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service_file import BackendName


class Bounds(NamedTuple):
    """The values that an input may hold. A row with any other is a bad request, for this reason."""

    least: float
    most: float
    because: str


@dataclass(frozen=True, eq=False)
class Call:
    """One engine node. Its mappings are keyed by the model's names for its tensors."""

    node: str
    op: str
    stage: int
    #: With rows first in all that it takes and gives.
    model: Model
    reads: Mapping[str, str]
    takes: Mapping[str, ColumnType]
    gives: Mapping[str, ColumnType]
    verdict: Verdict
    tied: Sequence[str]
    bounds: Mapping[str, Bounds]
    #: Set where it runs in fp16.
    half: Half | None = None

    @cached_property
    def writes(self) -> dict[str, str]:
        return {name: f"{self.node}.{name}" for name in self.gives}

    @cached_property
    def lengths(self) -> set[str]:
        return {kind.lengths for kind in self.takes.values() if kind.varies}

    @property
    def read_on_host(self) -> list[str]:
        """The inputs whose values decide which rows run, or which run together."""
        ids, limited = self.verdict.ids.inputs if self.verdict.ids else (), self.half.limits if self.half else ()
        return [*self.bounds, *self.verdict.feeding.settings, *ids, *limited]

    @cached_property
    def check_ids(self) -> Callable[[Mapping[str, Array]], str | None]:
        assert self.verdict.ids
        return open_id_check(self.verdict.ids)


@dataclass(eq=False)
class Chain:
    """Columns are named `NODE.OUTPUT`. The cached properties hold once the plan is complete."""

    backend: BackendName
    calls: list[Call] = field(default_factory=list)
    #: The columns that come back to the host.
    outputs: list[str] = field(default_factory=list)
    #: Whether nodes of one stage may overlap.
    parallel: bool = True
    #: Rises as pieces finish, which tells a long batch from a hung one.
    stored: int = 0

    def admits(self, call: Call) -> bool:
        """A piece has one length, so a chain's nodes must vary together."""
        if not self.calls:
            return True
        lengths = {label for member in self.calls for label in member.lengths}
        made = {ref for member in self.calls for ref in member.writes.values()}
        if not made.isdisjoint(map(call.reads.__getitem__, call.read_on_host)):
            return False
        takes = {member.reads[name]: kind for member in self.calls for name, kind in member.takes.items()}
        if any(takes.get(call.reads[name], kind) != kind for name, kind in call.takes.items()):
            return False
        follows = not made.isdisjoint(call.reads.values())
        return call.lengths <= lengths if call.lengths else follows or not lengths

    @cached_property
    def types(self) -> dict[str, ColumnType]:
        types: dict[str, ColumnType] = {}
        for call in self.calls:
            types |= {call.reads[name]: kind for name, kind in call.takes.items()}
            types |= {call.writes[name]: kind for name, kind in call.gives.items()}
        return types

    @cached_property
    def inputs(self) -> list[str]:
        """The columns that come from the host."""
        made = {ref for call in self.calls for ref in call.writes.values()}
        return [ref for ref in self.types if ref not in made]

    @cached_property
    def lengths(self) -> set[str]:
        return {label for call in self.calls for label in call.lengths}

    @cached_property
    def needed(self) -> dict[Call, dict[str, Output]]:
        """Of each node, the outputs that something reads, or else all. Only those decide how it may be run."""
        read = {*self.outputs, *(ref for call in self.calls for ref in call.reads.values())}
        return {
            call: {name: one for name, one in call.verdict.outputs.items() if call.writes.get(name) in read}
            or {name: call.verdict.outputs[name] for name in call.gives}
            for call in self.calls
        }

    @cached_property
    def side(self) -> Side | None:
        """Where rows are padded. With none, each piece holds rows of equal length."""
        allowed = [one.sides for call in self.calls if call.lengths for one in self.needed[call].values()]
        return next((side for own in allowed[:1] for side in own if all(side in sides for sides in allowed)), None)

    @property
    def padded(self) -> bool:
        return self.side is not None

    @cached_property
    def settings(self) -> list[str]:
        """The inputs on which all rows of a piece must agree."""
        return sorted({call.reads[name] for call in self.calls for name in call.verdict.feeding.settings})

    @cached_property
    def max_length(self) -> int | None:
        limits = [self.types[ref].max_length for ref in self.inputs if self.types[ref].varies]
        limits += [one for call in self.calls if call.lengths for one in (call.model.max_length, call.verdict.longest)]
        return min(filter(None, limits), default=None)

    @cached_property
    def min_length(self) -> int:
        return max((call.model.spec.min_length for call in self.calls if call.lengths), default=1)

    @cached_property
    def shortest_piece(self) -> int:
        """Padding brings shorter rows up to this."""
        return max(call.verdict.shortest for call in self.calls) if self.padded else 0

    @cached_property
    def max_rows(self) -> int | None:
        if not all(one.batches for own in self.needed.values() for one in own.values()):
            return 1
        limits = (one for call in self.calls for one in (call.model.spec.max_rows, call.verdict.feeding.fixed_rows))
        return min(filter(None, limits), default=None)

    @cached_property
    def row_bytes(self) -> int:
        """Of all its tensors, at length 1."""
        return sum(kind.row_bytes() for kind in self.types.values())

    @cached_property
    def half_precision(self) -> bool:
        return self.backend == "tensorrt" and any(call.half for call in self.calls)

    def slower_ways(self) -> Iterator[tuple[Call, str, str]]:
        """Each model that keeps it from the fastest way, with the way that it runs in, and why."""
        for call in (one for one in self.calls if one.model.version):
            outputs = self.needed[call].values()
            if because := next((one.because for one in outputs if not one.batches), None):
                yield call, "one row at a time", because
            elif call.lengths and not self.padded and self.max_rows != 1:
                otherwise = "the nodes that run with it can't all be padded on one side"
                yield (
                    call,
                    "only with rows of equal length",
                    next((one.because for one in outputs if one.because), otherwise),
                )

    def doubts(self) -> Iterator[tuple[Call, str]]:
        """Each model that gave no finite answer for example rows."""
        for call, outputs in self.needed.items():
            for name in (name for name, output in outputs.items() if not output.finite):
                yield call, f'on example rows, model "{call.model.name}" fails, or "{name}" holds NaN or infinity'

    def half_errors(self) -> Iterator[tuple[Call, str, float]]:
        """Each model in fp16, with its worst output and that one's error."""
        for call in self.calls:
            if call.half:
                errors = {name: call.half.errors[name] for name in self.needed[call]}
                known = {name: math.inf if error is None else error for name, error in errors.items()}
                yield call, *max(known.items(), key=lambda item: item[1])

    def require_right_in_half(self) -> None:
        for call, output, error in self.half_errors():
            if error > (tolerance := call.model.spec.tolerance):
                problem = f"is {error:.2g} off, past its tolerance {tolerance}" if error < math.inf else "overflows"
                raise ServiceError(
                    f'model "{call.model.name}" can\'t be served in fp16: on example rows, "{output}" {problem}; '
                    "remove precision: fp16"
                )

    def reader_of(self, ref: str) -> str:
        return next(call.node for call in self.calls if ref in call.reads.values())
