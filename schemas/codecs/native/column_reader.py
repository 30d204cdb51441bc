"""Parsed requests' inputs, as one column for each."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import compress
from operator import length_hint
from typing import Any, TypeAlias

import numpy as np

from headrace.schemas.columns import Array, Column, ColumnType, Indices, concatenate, take
from headrace.schemas.errors import Failure
from headrace.schemas.inputs import bulk_reader, read_input
from headrace.schemas.requests import Requests
from headrace.schemas.service.workflow_spec import InputSpec

#: Takes an input's name, a value that does not fit it, whether that came in JSON, and why it does not.
Describe: TypeAlias = Callable[[str, Any, bool, ValueError], Failure]

# Below this many values, halving in search of an unusual one costs more than reading each alone.
_FEW = 4


class ColumnReader:
    def __init__(self, specs: Mapping[str, InputSpec], describe: Describe) -> None:
        self._specs = specs
        self._describe = describe
        self._bulk = {name: bulk_reader(spec.type) for name, spec in specs.items()}

    def read(self, batch: Requests, values_of: Callable[[str, Indices | None], list[Any]], counts: Indices) -> None:
        """Fills in the batch's columns, owners and failures. `counts` gives each message's rows.

        `values_of` gives an input's values in some of the messages, or with None in all.
        """
        if not batch.failures and (counts == 1).all() and not any(one.rows for one in batch.shaped.values()):
            with suppress(ValueError):
                batch.columns = {name: read(values_of(name, None)) for name, read in self._bulk.items()}
                batch.owners = np.arange(len(counts))
                return

        def standing() -> Indices:
            counts[list(batch.failures)] = 0
            return np.flatnonzero(counts)

        owners = {}
        # A shared input is repeated `rows` times, so it waits until the others have borne that number out.
        for name in sorted(self._specs, key=lambda name: self._specs[name].shared):
            indices = standing()
            values = values_of(name, indices if len(indices) < len(counts) else None)
            if parts := self._read(batch, name, values, indices):
                batch.columns[name] = concatenate([column for _, column in parts])
                order = np.concatenate([own for own, _ in parts])
                owners[name] = np.repeat(order, counts[order])
        indices = standing()
        batch.owners = np.repeat(indices, counts[indices])
        for name, rows in owners.items():
            if not np.array_equal(rows, batch.owners):
                kept = np.flatnonzero(counts[rows])
                batch.columns[name] = take(batch.columns[name], kept[rows[kept].argsort(kind="stable")])

    def _read(self, batch: Requests, name: str, values: list[Any], indices: Indices) -> list[tuple[Indices, Column]]:
        """Columns, each with the messages that it came from. The most usual form is read in bulk."""
        many = np.isin(indices, [index for index, own in batch.shaped.items() if own.rows]) if batch.shaped else None
        if values and (many is None or not many.any()):
            with suppress(ValueError):
                return [(indices, self._bulk[name](values))]
        usual = _usual(values, self._specs[name].type)
        if many is not None:
            usual &= ~many
        parts = self._in_bulk(batch, name, list(compress(values, usual.tolist())), indices[usual])
        others = np.flatnonzero(~usual)
        if len(others) > _FEW and usual.sum() > len(values) // 8:
            return parts + self._read(batch, name, take(values, others), indices[others])
        return parts + self._one_by_one(batch, name, take(values, others), indices[others])

    def _in_bulk(self, batch: Requests, name: str, values: list[Any], indices: Indices) -> list[tuple[Indices, Column]]:
        """It halves around the values that need a closer look."""
        if len(values) <= _FEW:
            return self._one_by_one(batch, name, values, indices)
        with suppress(ValueError):
            return [(indices, self._bulk[name](values))]
        halves = slice(len(values) // 2), slice(len(values) // 2, None)
        return [part for half in halves for part in self._in_bulk(batch, name, values[half], indices[half])]

    def _one_by_one(
        self, batch: Requests, name: str, values: list[Any], indices: Indices
    ) -> list[tuple[Indices, Column]]:
        parts = []
        for at, (index, value) in enumerate(zip(indices.tolist(), values, strict=True)):
            rows = batch.shaped[index].rows if index in batch.shaped else None
            try:
                column = read_input(value, self._specs[name], rows, batch.json[index])
                parts.append((indices[at : at + 1], column))
            except ValueError as error:
                batch.failures[index] = self._describe(name, value, batch.json[index], error)
        return parts


def _usual(values: list[Any], kind: ColumnType) -> Array:
    """Which values have the commonest length, or where lengths vary, the commonest type."""
    forms = map(length_hint, values) if kind.numeric and not kind.varies else map(id, map(type, values))
    found = np.fromiter(forms, np.int64, len(values))
    sample, counts = np.unique(found[:: len(found) // 64 + 1], return_counts=True)
    usual: Array = found == (sample[counts.argmax()] if len(sample) else 0)
    return usual
