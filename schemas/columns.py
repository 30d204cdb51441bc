"""Columns: one value for each row of a batch."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]

NUMERIC_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)


@dataclass(frozen=True)
class Examples:
    """Realistic rows of a column, on which the models that read it are examined."""

    #: Stands for all that the rows depend on.
    key: str
    #: Gives a row for each of these lengths. Columns of one node agree, row by row.
    make: Callable[[Sequence[int]], list[Array]] = field(compare=False, repr=False)


@dataclass(frozen=True)
class ColumnType:
    """What one row of a column holds. In `shape`, -1 stands for the one length that varies."""

    dtype: str
    shape: tuple[int, ...] = ()
    #: Varying columns with the same label have the same length in each row.
    lengths: str = ""
    max_length: int | None = None
    #: Marks the real positions of the columns that share its `lengths`, which lets engines pad them.
    is_mask: bool = False
    padding: int = 0
    #: Valid integers lie in `range(bound)`. Generated inputs stay within it.
    bound: int | None = None
    #: Its model's own library pads it on the left.
    pads_left: bool = False
    examples: Examples | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if not isinstance(self.dtype, str):
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)

    @property
    def numeric(self) -> bool:
        return self.dtype in NUMERIC_DTYPES

    @property
    def varies(self) -> bool:
        return -1 in self.shape

    @property
    def axis(self) -> int:
        return self.shape.index(-1)

    def shape_at(self, length: int) -> tuple[int, ...]:
        return tuple(length if size == -1 else size for size in self.shape)

    def row_bytes(self, length: int = 1) -> int:
        return math.prod(self.shape_at(length)) * np.dtype(self.dtype if self.numeric else object).itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.shape else self.dtype


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of varying length, end to end: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` always has the varying dimension first; `axis` says where a row has it.
    """

    values: Array
    offsets: Indices
    axis: int = 0

    def __post_init__(self) -> None:
        offsets = np.asarray(self.offsets).astype(np.int64, casting="same_kind", copy=False)
        object.__setattr__(self, "values", np.asarray(self.values))
        object.__setattr__(self, "offsets", offsets)
        spans = offsets.ndim == 1 and len(offsets) and offsets[0] == 0 and offsets[-1] == len(self.values)
        if not spans or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to the number of values, {len(self.values)}")

    @classmethod
    def from_lengths(cls, values: Array, lengths: Sequence[int] | Array, axis: int = 0) -> Self:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets, axis)

    @classmethod
    def from_rows(cls, rows: Sequence[Array], axis: int = 0) -> Self:
        if axis:
            rows = [np.moveaxis(row, axis, 0) for row in rows]
        return cls.from_lengths(np.concatenate(rows), list(map(len, rows)), axis)

    @classmethod
    def from_array(cls, array: Array, axis: int = 0) -> Self:
        """Rows of equal length, from an array with rows first."""
        moved = np.moveaxis(array, axis + 1, 1)
        rows, length, *rest = moved.shape
        return cls(moved.reshape(rows * length, *rest), np.arange(rows + 1) * length, axis)

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        row = range(len(self))[row]
        values = self.values[self.offsets[row] : self.offsets[row + 1]]
        return np.moveaxis(values, 0, self.axis) if self.axis else values

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def positions(self, rows: Indices) -> Indices:
        """Where in `values` the given rows lie, in their order."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        shifts: Indices = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return shifts + np.arange(len(shifts))


@dataclass(frozen=True, eq=False)
class Windows:
    """What an op gives that cuts rows into windows: row `i` has those from `offsets[i]` to `offsets[i + 1]`."""

    #: With a row for each window.
    column: "Column"
    offsets: Indices

    @property
    def numbers(self) -> Ragged:
        return Ragged(np.arange(self.offsets[-1]), self.offsets)


#: An array with rows first, a `Ragged`, or a sequence of `str` or `bytes`. Only the op that reads a column
#: knows which, so its type is left open.
Column: TypeAlias = Any
Columns: TypeAlias = Mapping[str, Column]


def take(column: Column, rows: Indices) -> Column:
    if isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, Ragged):
        return Ragged.from_lengths(column.values[column.positions(rows)], column.lengths[rows], column.axis)
    if isinstance(column, Windows):
        numbers = take(column.numbers, rows)
        return Windows(take(column.column, numbers.values), numbers.offsets)
    return list(map(column.__getitem__, rows.tolist()))


def between(column: Column, rows: range) -> Column:
    if len(rows) == len(column):
        return column
    return take(column, np.array(rows)) if isinstance(column, Ragged) else column[rows.start : rows.stop]


def concatenate(parts: Sequence[Column]) -> Column:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, Ragged):
        values = np.concatenate([part.values for part in parts])
        return Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]), first.axis)
    if isinstance(first, Windows):
        numbers = concatenate([part.numbers for part in parts])
        return Windows(concatenate([part.column for part in parts]), numbers.offsets)
    return list(chain.from_iterable(parts))


def copy(column: Column) -> Column:
    if isinstance(column, Ragged):
        return Ragged(column.values.copy(), column.offsets.copy(), column.axis)
    if isinstance(column, Windows):
        return Windows(copy(column.column), column.offsets.copy())
    return (
        column.copy()
        if isinstance(column, np.ndarray)
        else [list(row) for row in column]
        if _is_nested(column)
        else list(column)
    )


def read_only(column: Column) -> Column:
    """A view that can't be written, and that `setflags` can't make writable."""
    if isinstance(column, np.ndarray):
        return np.asarray(column.data.toreadonly())
    if isinstance(column, Ragged):
        return Ragged(read_only(column.values), read_only(column.offsets), column.axis)
    return tuple(map(tuple, column) if _is_nested(column) else column)


def _is_nested(column: Column) -> bool:
    return bool(column) and isinstance(column[0], (list, tuple))


def type_of(column: Column) -> ColumnType:
    """The type of a column that has rows. Raises `ValueError` for what is not a column."""
    if isinstance(column, Ragged):
        shape = list(column.values.shape[1:])
        shape.insert(column.axis, -1)
        return _numeric_type(column.values.dtype, tuple(shape))
    if isinstance(column, np.ndarray) and column.ndim:
        return _numeric_type(column.dtype, column.shape[1:])
    if isinstance(column, Windows):
        return type_of(column.column)
    if isinstance(column, list | tuple):
        if (kinds := set(map(type, column))) in ({str}, {bytes}):
            return ColumnType(kinds.pop().__name__)
        if kinds and kinds <= {list, tuple} and set(map(type, chain.from_iterable(column))) <= {str}:
            return ColumnType("str", (-1,))
    raise ValueError("expected an array with rows first, a Ragged, or a list of str or of bytes")


@functools.lru_cache(1024)
def _numeric_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> ColumnType:
    if dtype.name not in NUMERIC_DTYPES:
        raise ValueError(f"expected an array of numbers, got {dtype.name}")
    return ColumnType(dtype.name, shape)
