"""Which of a batch's rows a column holds, where branches, failures and windows make them differ."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace.schemas.columns import (
    Array,
    Column,
    Columns,
    ColumnType,
    Indices,
    Ragged,
    Windows,
    concatenate,
    take,
    type_of,
)

# A window's id is its row's number, followed by its own in this many bits.
_WINDOW_BITS = 24


class RowSet(NamedTuple):
    #: Rising.
    ids: Indices
    are_windows: bool = False

    @property
    def owners(self) -> Indices:
        return self.ids >> _WINDOW_BITS if self.are_windows else self.ids

    def row_of(self, own_id: int) -> int:
        return own_id >> _WINDOW_BITS if self.are_windows else own_id

    def where(self, flags: Array) -> "RowSet":
        return self if flags.all() else RowSet(self.ids[flags], self.are_windows)

    def without(self, rows: Sequence[int]) -> "RowSet":
        return self.where(np.isin(self.owners, rows, invert=True)) if rows else self

    def intersect(self, other: "RowSet") -> "RowSet":
        if other is self:
            return self
        if other.are_windows > self.are_windows:
            return other.intersect(self)
        return self.where(np.isin(self.ids if other.are_windows else self.owners, other.ids))

    def select(self, column: Column, wanted: "RowSet") -> Column:
        """From a column that holds these rows. A row's value is repeated for each of its windows."""
        if wanted is self or (len(wanted.ids) == len(self.ids) and wanted.are_windows == self.are_windows):
            return column
        return take(column, self.ids.searchsorted(wanted.ids if self.are_windows else wanted.owners))

    def gather(self, column: Column, wanted: "RowSet") -> Column:
        """As `select`, but for rows: each one's windows become a length that varies."""
        if not self.are_windows:
            return self.select(column, wanted)
        kept = self.intersect(wanted)
        column, offsets = self.select(column, kept), np.append(kept.owners.searchsorted(wanted.ids), len(kept.ids))
        if isinstance(column, np.ndarray):
            return Ragged(column, offsets)
        return [list(take(column, np.arange(*offsets[at : at + 2]))) for at in range(len(wanted.ids))]


def expand(rows: RowSet, columns: Columns) -> tuple[RowSet, Columns]:
    """From `Windows` columns, which agree on each row's count, to columns with a row for each window."""
    if not columns:
        return RowSet(rows.ids, are_windows=True), columns
    first: Windows = next(iter(columns.values()))
    starts = np.repeat((rows.ids << _WINDOW_BITS) - first.offsets[:-1], np.diff(first.offsets))
    return RowSet(starts + np.arange(len(starts)), True), {name: one.column for name, one in columns.items()}


def merge(
    sources: Sequence[tuple[RowSet, Column]], rows: RowSet, kind: ColumnType | None
) -> tuple[RowSet, Column, RowSet]:
    """Each row from the first source that holds it. The last holds them all.

    Returns the rows, their column, and the rows that are left out because their source is not of the list's type.
    """
    parts, order, left = [], [rows.ids[:0]], rows
    for held, column in sources:
        if len((own := left.intersect(held)).ids):
            left = RowSet(np.setdiff1d(left.ids, own.ids, assume_unique=True), rows.are_windows)
            found = type_of(part := held.select(column, own))
            kind = kind or found
            if found.dtype == kind.dtype and (
                found.shape == kind.shape or (found.varies and kind.shape and not kind.numeric)
            ):
                parts.append(part)
                order.append(own.ids)
    fits = np.isin(rows.ids, ids := np.concatenate(order))
    return (
        rows.where(fits),
        take(concatenate(parts), ids.argsort()) if parts else None,
        RowSet(rows.ids[~fits], rows.are_windows),
    )
