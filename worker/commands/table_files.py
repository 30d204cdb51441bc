"""Ids and their vectors from .npy, .npz, Parquet or CSV, a few megabytes at a time. Mistakes are `ValueError`s."""

import csv
import io
import math
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from headrace.producers.files.cells import Cells
from headrace.producers.files.csv_rows import find_header, plain_heading, read_rows
from headrace.schemas.columns import Array
from headrace.schemas.service.workflow_spec import InputSpec

_CHUNK_VALUES = 1 << 20
_MAX_CHUNK_ROWS = 50_000
_INTEGER, _NUMBER = InputSpec(dtype="int64"), InputSpec(dtype="float64")


class TableRows(NamedTuple):
    #: `int64`, or text as objects.
    ids: Array
    vectors: Array
    #: The share of the file that has been read.
    done: float


def read_table(path: Path, id_column: str | None, text_ids: bool) -> Iterator[TableRows]:
    match path.suffix.lower():
        case ".npy":
            with path.open("rb") as file:
                yield from _numpy(file, None)
        case ".npz":
            yield from _archive(path, id_column or "ids")
        case ".parquet" | ".pq":
            yield from _parquet(path, id_column or "id")
        case ".csv" | ".tsv":
            yield from _csv(path, id_column or "id", text_ids)
        case _:
            raise ValueError("expected a .npy, .npz, .parquet or .csv file")


def _chunk_rows(width: int) -> int:
    return max(1, min(_CHUNK_VALUES // max(width, 1), _MAX_CHUNK_ROWS))


def _ids(values: Array) -> Array:
    if values.dtype.kind in "iu":
        return values.astype(np.int64)
    if values.dtype.kind not in "UO" or not set(map(type, values.tolist())) <= {str}:
        raise ValueError(f"ids must all be integers or all text, but they are {values.dtype.name}, or some are empty")
    return values.astype(object)


class _Stream:
    """An array in numpy's format, read from its start."""

    def __init__(self, file: IO[bytes]) -> None:
        formats = np.lib.format
        read_header = (
            formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
        )
        self.shape, by_column, self.dtype = read_header(file)
        if self.dtype.kind not in "iufU":
            raise ValueError(f"an array holds {self.dtype.name}, not numbers or text")
        if by_column:
            raise ValueError("an array is in Fortran order; save np.ascontiguousarray of it")
        self._file = file

    def read(self, rows: int) -> Array:
        if len(content := self._file.read(size := rows * math.prod(self.shape[1:]) * self.dtype.itemsize)) < size:
            raise ValueError("the file is cut short")
        return np.frombuffer(content, self.dtype).reshape(rows, *self.shape[1:])


def _numpy(file: IO[bytes], id_file: IO[bytes] | None) -> Iterator[TableRows]:
    """With no ids, a vector's id is its row's number."""
    vectors, ids = _Stream(file), id_file and _Stream(id_file)
    if len(vectors.shape) != 2 or vectors.dtype.kind == "U":
        raise ValueError(f"expected numbers as [rows, width], got {vectors.dtype.name}{list(vectors.shape)}")
    count, width = vectors.shape
    if ids and ids.shape != (count,):
        raise ValueError(f"there are {count:,} vectors, but the ids have the shape {list(ids.shape)}")
    for start in range(0, count, _chunk_rows(width)):
        end = min(start + _chunk_rows(width), count)
        yield TableRows(
            _ids(ids.read(end - start)) if ids else np.arange(start, end), vectors.read(end - start), end / count
        )


def _archive(path: Path, id_name: str) -> Iterator[TableRows]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {plain_heading(name.removesuffix(".npy")): name for name in archive.namelist()}
            has_ids = (key := plain_heading(id_name)) in names
            if len(others := [name for plain, name in names.items() if plain != key]) != 1:
                raise ValueError(f'expected "{id_name}" and one more array, but it holds {", ".join(names)}')
            yield from _numpy(archive.open(others[0]), archive.open(names[key]) if has_ids else None)
    except zipfile.BadZipFile as error:
        raise ValueError(str(error)) from None


def _parquet(path: Path, id_name: str) -> Iterator[TableRows]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        # pandas writes its index as a column.
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        if len(found := [name for name in names if plain_heading(name) == plain_heading(id_name)]) != 1:
            raise ValueError(f'expected one column "{id_name}" among {", ".join(names[:20])}; name it with --id-column')
        done = 0
        for batch in file.iter_batches(_chunk_rows(256), columns=names):
            parts = [_parquet_values(name, batch[name]) for name in names if name != found[0]]
            done += len(batch)
            ids = _ids(batch[found[0]].to_numpy(zero_copy_only=False))
            yield TableRows(
                ids,
                np.concatenate([np.empty((len(ids), 0), np.float32), *parts], axis=1),
                done / file.metadata.num_rows,
            )


def _parquet_values(name: str, column: Any) -> Array:
    """A column of numbers, or of lists of them."""
    is_list = hasattr(column, "value_lengths")
    if column.null_count or (is_list and len(column.value_lengths().unique()) > 1):
        raise ValueError(f'column "{name}" has empty values, or lists of differing length')
    values: Array = (column.flatten() if is_list else column).to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "iuf":
        raise ValueError(f'column "{name}" holds {column.type}, but every column but the id must hold numbers')
    return values.reshape(len(column), -1)


def _csv(path: Path, id_name: str, text_ids: bool) -> Iterator[TableRows]:
    with path.open("rb") as raw, io.TextIOWrapper(raw, "utf-8-sig", newline="") as lines:
        first, dialect, header = find_header(str(path), lines, [id_name])
        place, cells, size = header.index(plain_heading(id_name)), Cells(dialect["delimiter"]), path.stat().st_size
        # A spreadsheet may leave empty columns at the end, and pandas its index at the start.
        named = [at for at, name in enumerate(header) if name not in ("", "unnamed:_0") and at != place]

        def read(number: int, row: list[str] | csv.Error) -> tuple[Any, list[Any]]:
            try:
                if (
                    isinstance(row, csv.Error)
                    or len(row) <= max([place, *named])
                    or any(map(str.strip, row[len(header) :]))
                ):
                    raise ValueError(f"expected {len(header)} cells")
                return row[place] if text_ids else _integer(row[place], cells), _values(row, named, header, cells)
            except (ValueError, msgspec.DecodeError) as error:
                raise ValueError(f"line {first + number}: {error}") from None

        rows = (
            one for one in read_rows(lines, dialect) if isinstance(one[1], csv.Error) or any(map(str.strip, one[1]))
        )
        while chunk := [read(*one) for one in islice(rows, _chunk_rows(256))]:
            ids, vectors = zip(*chunk, strict=True)
            if len(set(map(len, vectors))) > 1:
                raise ValueError("its vectors differ in length")
            yield TableRows(
                np.array(ids, object if text_ids else np.int64), np.array(vectors, float), raw.tell() / size
            )


def _integer(cell: str, cells: Cells) -> int:
    try:
        value = cells.read("id", cell, _INTEGER)
    except ValueError:
        value = None
    if not isinstance(value, int) or not -(1 << 63) <= value < 1 << 64:
        raise ValueError(f'the id "{cell[:40]}" is not a plain 64-bit integer; for text ids, add --text-ids')
    return value - (1 << 64) if value >= 1 << 63 else value


def _values(row: list[str], places: list[int], header: list[str], cells: Cells) -> list[Any]:
    """One number in each cell, or in the only cell a list such as [1, 2.5]."""
    if len(places) == 1 and row[places[0]].lstrip().startswith("["):
        return msgspec.json.decode(row[places[0]], type=list[float])
    return [cells.read(header[at], row[at], _NUMBER) for at in places]
