"""`lookup`: ids to their vectors in a table."""

import logging
import time
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np

from headrace.pipeline.op import Batch, Op, Types, register
from headrace.pipeline.tables.store import StoreDown
from headrace.pipeline.tables.table import Table
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import Array, Column, Columns, ColumnType, Ragged, take

log = logging.getLogger(__name__)

# Where defaults stand in, a store that is down is left alone for this long, so that few batches wait for it.
_REST_S = 1
_QUIET_S = 30
_MAX_ROW_BYTES = 64 << 20


@dataclass(frozen=True)
class LookupConfig:
    table: str
    pooling: Literal["sum", "mean"] | None = None


@register("lookup")
class Lookup(Op[LookupConfig]):
    inputs = ("ids",)

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        self.setup(resources)
        if not (info := self._table.current.info):
            raise ValueError(f'table "{self.config.table}" is plain, and holds no vectors')
        vectors = None
        if ids := inputs["ids"]:
            if len(ids.shape) > 1 or not ids.dtype.startswith("str" if info.ids == "text" else ("int", "uint")):
                raise ValueError(f'"ids" must be one {info.ids} id or a list of them, but is {ids}')
            vectors = ColumnType("float32", (*(() if self.config.pooling else ids.shape), info.width))
        return {"y": vectors} | ({"defaulted": ColumnType("bool")} if self._spec.on_outage == "defaults" else {})

    def setup(self, resources: Resources) -> None:
        self._table = resources.table(self.config.table)
        self._spec = resources.service.file.tables[self.config.table]
        self._rest_until = 0.0

    def process(self, batch: Batch) -> Columns:
        table, column = self._table.current, batch["ids"]
        assert table.info
        ids, size = _flat(column, table.info.ids == "text"), 4 * table.info.width
        if (long := ids.lengths * size > _MAX_ROW_BYTES).any():
            batch.reject(long, f"its ids' vectors would take over {_MAX_ROW_BYTES:,} bytes", "too_large")
            raise ValueError
        if not self.config.pooling or len(ids.values) * size <= _MAX_ROW_BYTES:
            y, missing, defaulted = self._look_up(table, ids, column, batch)
        else:
            # What is pooled need not all be in memory at once.
            groups = np.split(
                np.arange(batch.rows), np.flatnonzero(np.diff(ids.offsets[:-1] * size // _MAX_ROW_BYTES)) + 1
            )
            parts = [self._look_up(table, take(ids, rows), column, batch) for rows in groups]
            y, missing, defaulted = map(np.concatenate, zip(*parts, strict=True))
        if self._spec.missing == "reject":
            batch.reject(missing, f'an id is not in table "{self.config.table}"')
        return {"y": y} | ({"defaulted": defaulted} if self._spec.on_outage == "defaults" else {})

    def _look_up(self, table: Table, ids: Ragged, column: Column, batch: Batch) -> tuple[Column, Array, Array]:
        """The rows' outputs, and which rows have an id that is missing, or that got a default."""
        vectors, missing, defaulted = self._vectors(table, ids.values, batch)
        if count := int(missing.sum()):
            batch.count("missing", count)
        return self._shaped(vectors, ids, column), _any_in_row(missing, ids), _any_in_row(defaulted, ids)

    def _vectors(self, table: Table, ids: Array, batch: Batch) -> tuple[Array, Array, Array]:
        vectors, missing, unknown = table.cached(ids)
        defaulted = np.zeros(len(ids), bool)
        batch.count("cached", len(ids) - len(unknown))
        if len(unknown) and time.monotonic() >= self._rest_until:
            try:
                vectors[unknown], missing[unknown] = table.fetch(ids[unknown])
                batch.count("fetched", len(unknown))
                return vectors, missing, defaulted
            except StoreDown as error:
                if self._spec.on_outage != "defaults":
                    raise
                self._rest_until = (now := time.monotonic()) + _REST_S
                if now >= self.common.get("quiet until", 0):
                    self.common["quiet until"] = now + _QUIET_S
                    log.warning("serving defaults", extra={"table": self.config.table, "because": str(error)})
        if len(unknown):
            vectors[unknown], defaulted[unknown] = 0, True
            batch.count("defaulted", len(unknown))
        return vectors, missing, defaulted

    def _shaped(self, vectors: Array, ids: Ragged, column: Column) -> Column:
        if not self.config.pooling:
            if isinstance(column, np.ndarray):
                return vectors.reshape(*column.shape, vectors.shape[1])
            if isinstance(column, tuple) and isinstance(column[0], str):
                return vectors
            if (declared := self.input_types["ids"]) and not declared.varies:
                return vectors.reshape(len(ids), -1, vectors.shape[1])
            return Ragged(vectors, ids.offsets.copy())
        lengths = ids.lengths
        pooled = np.zeros((len(ids), vectors.shape[1]), np.float32)
        pooled[lengths > 0] = np.add.reduceat(vectors, ids.offsets[:-1][lengths > 0])
        return pooled / np.maximum(lengths, 1, dtype=np.float32)[:, None] if self.config.pooling == "mean" else pooled


def _flat(column: Column, is_text: bool) -> Ragged:
    if is_text != isinstance(column, tuple):
        raise ValueError(f"this table's ids are {'text' if is_text else 'integers'}")
    if isinstance(column, tuple):
        rows = [(one,) for one in column] if isinstance(column[0], str) else column
        return Ragged.from_lengths(np.fromiter(chain.from_iterable(rows), object), list(map(len, rows)))
    ids = column if isinstance(column, Ragged) else Ragged.from_array(column.reshape(len(column), -1))
    return Ragged(ids.values.astype(np.int64, casting="same_kind"), ids.offsets)


def _any_in_row(flags: Array, ids: Ragged) -> Array:
    if not flags.any():
        return np.zeros(len(ids), bool)
    counts: Array = np.diff(np.concatenate([[0], np.cumsum(flags)])[ids.offsets])
    return counts > 0
