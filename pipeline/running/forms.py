"""What an op returned, as a column.

Where an op declares no types and returns Python lists, its rows may differ in form: `0` beside `0.5`, or `[]` beside
`[1]`. One column can't hold that, so each row's own form is noted, and the worker runs unlike requests apart.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from headrace.schemas.columns import Column, ColumnType, Ragged, Windows, type_of
from headrace.schemas.tensors import cast, read_rows

#: Beside a step's outputs, each row's form as text, if they differ.
FORMS = "~"


def as_column(column: Any, rows: int, declared: ColumnType | None) -> tuple[Column, list[str] | None]:
    """With its rows' forms, if they differ. Raises `ValueError`."""
    if isinstance(column, Windows):
        return column, None
    forms = None
    if isinstance(column, list | tuple):
        if not declared and column:
            column, forms = _from_lists(column)
        elif declared and declared.numeric:
            column = read_rows(column, declared, rows) if declared.varies else cast(np.asarray(column), declared.dtype)
    if isinstance(column, np.ndarray) and column.dtype.kind in "UOT":
        column = column.tolist()
    kind = type_of(column)
    if len(column) != rows:
        raise ValueError(f"expected {rows} rows, got {len(column)}")
    if declared and kind.dtype == "str" and kind.shape and set(map(len, column)) == set(declared.shape):
        kind = ColumnType("str", declared.shape)
    if declared and (kind.dtype, kind.shape) != (declared.dtype, declared.shape):
        raise ValueError(f"declared as {declared}, got {kind}")
    if kind.dtype == "str":
        # A lone surrogate would fail later, in every request's encoder.
        "".join(map("".join, column) if kind.shape else column).encode()
    return column, forms


def _from_lists(rows: Sequence[Any]) -> tuple[Column, list[str] | None]:
    """Lists that are all empty count as lists of texts, which are the only lists that a result holds."""
    leaves, is_even = rows, True
    while (kinds := set(map(type, leaves))) and kinds <= {list, tuple}:
        is_even &= len(set(map(len, leaves))) == 1
        leaves = list(chain.from_iterable(leaves))
    if kinds <= {str, bytes}:
        return rows, None
    is_uniform = is_even and len(kinds) == 1 and np.ndarray not in kinds
    # Python's integers are int64, or past that, uint64.
    if is_uniform and ((whole := np.asarray(rows)).dtype == np.int64 or kinds != {int}):
        return whole, None
    arrays = list(map(np.asarray, rows))
    if {one.dtype.kind for one in arrays if one.size} == {"U"} and kinds <= {str, np.str_, np.ndarray}:
        return [one.tolist() for one in arrays], None
    forms = [f"{one.dtype}{one.shape}" for one in arrays]
    if any(one.dtype.kind not in "biuf" for one in arrays):
        raise ValueError("expected an array with rows first, a Ragged, or for each row numbers, a str, texts or bytes")
    if len({one.shape for one in arrays}) == 1:
        dtype = np.uint64 if kinds == {int} and min(leaves) >= 0 else None
        return np.array(rows, dtype), forms if len(set(forms)) > 1 else None
    filled = [one for one in arrays if one.size] or arrays[:1]
    if len({one.shape[1:] for one in filled}) > 1 or not all(one.ndim for one in arrays):
        raise ValueError("its rows differ in shape, and only the first of a row's sizes may vary")
    return Ragged.from_lengths(np.concatenate(filled), [len(one) if one.size else 0 for one in arrays]), forms
