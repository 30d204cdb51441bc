"""A batch cut into pieces that suit an engine, and put together again. Padding lives only here."""

from collections.abc import Callable, Container, Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np

from headrace.pipeline.engines.chain import Call, Chain
from headrace.schemas.columns import Array, Column, Columns, ColumnType, Indices, Ragged, type_of
from headrace.schemas.errors import Failure
from headrace.schemas.tensors import read_rows
from headrace.schemas.timings import OpTiming

Capacity: TypeAlias = Callable[[int], tuple[int, int]]

_CURE = "serve this model without precision: fp16"


def cut_sorted(lengths: Indices, padded: bool, capacity: Capacity, slack: int) -> Iterator[tuple[int, int, int]]:
    """Cut lengths that are sorted longest first into pieces: (start, end, the length to run at)."""
    start = 0
    while start < len(lengths):
        rows, length = capacity(int(lengths[start]))
        candidates = lengths[start : start + rows]
        # A row joins while the padding that a shorter piece would save is worth less than a piece.
        waste = np.cumsum(lengths[start] - candidates)
        end = start + int(np.count_nonzero(waste <= (slack if padded else 0)))
        yield start, end, length
        start = end


class Rows:
    """A chain's columns for one batch."""

    def __init__(self, chain: Chain, columns: Columns, count: int, only: Container[str] | None = None) -> None:
        self.chain = chain
        #: The calls to run, and the inputs and outputs of those.
        self.calls, self.inputs, self.wanted = chain.calls, chain.inputs, chain.outputs
        if only is not None:
            self.calls = [call for call in chain.calls if call.node in only]
            self.inputs = [ref for ref in chain.inputs if any(ref in call.reads.values() for call in self.calls)]
            self.wanted = [ref for call in self.calls for ref in call.writes.values() if ref in chain.outputs]
        self.count = count
        #: Texts are arrays of objects here.
        self.columns = {ref: _conform(ref, columns[ref], chain.types[ref], count) for ref in self.inputs}
        self._varying = [ref for ref in self.inputs if chain.types[ref].varies]
        #: Any one of the varying columns, all of which have the same offsets.
        self.layout: Ragged | None = self.columns[self._varying[0]] if self._varying else None
        #: For an output with a length of its own, a list of rows.
        self.results: dict[str, Column] = {}

    def misfits(self) -> dict[int, Failure]:
        """The rows that the engines can't take."""
        return self._past_fp16() | self._out_of_bounds() | self._wrong_lengths()

    def _wrong_lengths(self) -> dict[int, Failure]:
        if self.layout is None:
            return {}
        first, lengths, limit = self._varying[0], self.layout.lengths, self.chain.max_length
        node = self.chain.reader_of(first)
        shortest = self.chain.min_length
        checks = [(lengths < shortest, Failure("bad_request", f"{first} is shorter than {shortest}", node))]
        if limit:
            checks.append((lengths > limit, Failure("too_large", f"{first} is longer than {limit}", node)))
        for ref in self._varying[1:]:
            unequal = Failure("bad_request", f"{first} and {ref} differ in length", self.chain.reader_of(ref))
            checks.append((self.columns[ref].lengths != lengths, unequal))
        return {row: failure for bad, failure in checks for row in np.flatnonzero(bad).tolist()}

    def _out_of_bounds(self) -> dict[int, Failure]:
        failures: dict[int, Failure] = {}
        for call in self.calls:
            for name, (least, most, because) in call.bounds.items():
                values = _values(column := self.columns[ref := call.reads[name]])
                rows = _rows_where(column, ~((values >= least) & (values <= most)))
                failures |= dict.fromkeys(rows.tolist(), Failure("bad_request", f"{ref} {because}", call.node))
        return failures

    def _past_fp16(self) -> dict[int, Failure]:
        """A later layer may turn an overflow into a finite number, so these rows can't be told by their answers."""
        failures: dict[int, Failure] = {}
        for call in self.calls if self.chain.half_precision else ():
            for name, limit in call.half.limits.items() if call.half else ():
                values = _values(column := self.columns[ref := call.reads[name]])
                if not -limit <= values.min(initial=0) <= values.max(initial=0) <= limit:
                    message = f"{ref} has values past {limit:.3g}, which could overflow in fp16; {_CURE}"
                    rows = _rows_where(column, np.isfinite(values) & (np.abs(values) > limit))
                    failures |= dict.fromkeys(rows.tolist(), Failure("op_failed", message, call.node))
        return failures

    def cut(self, capacity: Capacity, slack: int) -> list["Piece"]:
        if self.layout is None and not self.chain.settings:
            size, _ = capacity(0)
            return [Piece(self, slice(start, min(start + size, self.count)), 0) for start in range(0, self.count, size)]
        lengths = np.zeros(self.count, np.int64) if self.layout is None else self.layout.lengths
        pieces = []
        for group in self._by_settings():
            order = group[np.argsort(-lengths[group], kind="stable")]
            cuts = cut_sorted(lengths[order], self.chain.padded, capacity, slack)
            pieces += [Piece(self, order[start:end], length) for start, end, length in cuts]
        return pieces

    def _by_settings(self) -> list[Indices]:
        settings = [self.columns[ref].reshape(self.count, -1) for ref in self.chain.settings if ref in self.columns]
        if all((one == one[0]).all() for one in settings):
            return [np.arange(self.count)]
        codes = np.hstack([np.unique(one, return_inverse=True)[1].reshape(one.shape) for one in settings])
        _, groups, counts = np.unique(codes, axis=0, return_inverse=True, return_counts=True)
        return np.split(groups.ravel().argsort(kind="stable"), counts.cumsum()[:-1])

    def outputs(self) -> dict[str, Column]:
        return {ref: _as_column(result, self.chain.types[ref]) for ref, result in self.results.items()}

    def overflows(self) -> dict[int, Failure]:
        """The rows that fp16 turned from finite numbers into NaN or infinity."""
        failures: dict[int, Failure] = {}
        for ref, column in self.outputs().items() if self.chain.half_precision else ():
            if len(rows := _not_finite(column)):
                excused = np.concatenate([_not_finite(given) for given in self.columns.values()])
                message = f"{ref} overflowed in fp16; {_CURE}"
                failure = Failure("op_failed", message, ref.partition(".")[0])
                failures |= dict.fromkeys(np.setdiff1d(rows, excused).tolist(), failure)
        return failures


class Piece:
    """Some rows of a batch, as dense arrays of one length."""

    def __init__(self, batch: Rows, rows: Indices | slice, length: int) -> None:
        self.count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        self.length = length
        self.calls, self.inputs, self.wanted = batch.calls, batch.inputs, batch.wanted
        self._batch = batch
        self._rows = rows

    @cached_property
    def _real(self) -> tuple[Array, Indices]:
        """Which positions of the dense form are real, and where those lie in a ragged column's values."""
        layout, rows = self._batch.layout, self._rows
        assert layout is not None and not isinstance(rows, slice)
        lengths = layout.offsets[rows + 1] - layout.offsets[rows]
        places = np.arange(self.length)[:: -1 if self._batch.chain.side == "left" else 1]
        return places < lengths[:, np.newaxis], layout.positions(rows)

    def stray_ids(self, call: Call) -> dict[int, Failure]:
        """The rows that hold an id outside one of the model's tables."""
        ids = call.verdict.ids
        if not (ids and (complaint := call.check_ids({name: self.gather(call.reads[name]) for name in ids.inputs}))):
            return {}
        rows = np.arange(self._rows.start, self._rows.stop) if isinstance(self._rows, slice) else self._rows
        if self.count == 1:
            return {int(rows[0]): Failure("bad_request", complaint, call.node)}
        first, second = (Piece(self._batch, half, self.length).stray_ids(call) for half in np.array_split(rows, 2))
        return first | second

    def timing(self, call: Call, rows: int, start_ns: int, end_ns: int, device_ns: int | None = None) -> OpTiming:
        """Of a node that ran it as so many `rows`, spare ones included."""
        positions, real = (rows * self.length, len(self._real[1])) if call.lengths else (rows, self.count)
        timing = OpTiming(call.node, call.op, call.stage, self.count, start_ns, end_ns, device_ns)
        timing.positions, timing.padding = positions, positions - real
        return timing

    def shape_of(self, ref: str) -> tuple[int, ...]:
        return self.count, *self._batch.chain.types[ref].shape_at(self.length)

    def gather(self, ref: str, out: Array | None = None) -> Array:
        column, kind = self._batch.columns[ref], self._batch.chain.types[ref]
        if not kind.varies:
            if out is None:
                return np.ascontiguousarray(column[self._rows])
            np.copyto(out, column[self._rows])
            return out
        if out is None:
            out = np.empty(self.shape_of(ref), kind.dtype)
        real, positions = self._real
        out.fill(kind.padding)
        _length_second(out, kind)[real] = column.values[positions]
        return out

    def store(self, ref: str, array: Array) -> None:
        """Copy an output's rows to their places in the batch, without their padding."""
        batch, kind = self._batch, self._batch.chain.types[ref]
        batch.chain.stored += 1
        if kind.varies and kind.lengths not in batch.chain.lengths:
            rows = batch.results.setdefault(ref, [None] * batch.count)
            for row, values in zip(np.arange(batch.count)[self._rows].tolist(), array.copy(), strict=True):
                rows[row] = values
            return
        if array.shape != self.shape_of(ref):
            raise ValueError(f"{ref} should have the shape {list(self.shape_of(ref))}, not {list(array.shape)}")
        if not kind.varies:
            if ref not in batch.results:
                batch.results[ref] = np.empty((batch.count, *kind.shape), array.dtype)
            batch.results[ref][self._rows] = array
            return
        array = _length_second(array, kind)
        if ref not in batch.results:
            assert batch.layout is not None
            values = np.empty((len(batch.layout.values), *array.shape[2:]), kind.dtype)
            batch.results[ref] = Ragged(values, batch.layout.offsets.copy(), kind.axis)
        real, positions = self._real
        batch.results[ref].values[positions] = array[real]


def _length_second(array: Array, kind: ColumnType) -> Array:
    return np.moveaxis(array, kind.axis + 1, 1) if kind.axis else array


def _conform(ref: str, column: Column, kind: ColumnType, rows: int) -> Column:
    """A column from an op that declares no types may need converting, or may not fit at all."""
    try:
        return read_rows(column, kind, rows) if kind.numeric else _texts(column, kind, rows)
    except ValueError as error:
        raise ValueError(f"the model takes {ref} as {kind}: {error}") from None


def _texts(column: Column, kind: ColumnType, rows: int) -> Array:
    if type_of(column).dtype != "str" or (array := np.array(column, object)).shape != (rows, *kind.shape):
        raise ValueError(f"got {type_of(column)}")
    return array


def _as_column(result: Column, kind: ColumnType) -> Column:
    if not kind.numeric:
        return [row.tolist() for row in result] if isinstance(result, list) else result.tolist()
    return Ragged.from_rows(result, kind.axis) if isinstance(result, list) else result


def _values(column: Column) -> Array:
    return column.values if isinstance(column, Ragged) else np.asarray(column)


def _not_finite(column: Column) -> Indices:
    values = _values(column)
    return _rows_where(column, ~np.isfinite(values)) if values.dtype.kind == "f" else np.arange(0)


def _rows_where(column: Column, flags: Array) -> Indices:
    """`flags` has one for each of the column's values."""
    found = np.flatnonzero(flags.any(axis=tuple(range(1, flags.ndim))))
    return column.offsets.searchsorted(found, side="right") - 1 if isinstance(column, Ragged) else found
