"""The values of one input, from one request or from many, as a column."""

import base64
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, starmap
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np

from headrace.schemas import tensors
from headrace.schemas.columns import Column, ColumnType, Ragged, concatenate
from headrace.schemas.errors import Failure, RequestError, suggest
from headrace.schemas.service.workflow_spec import InputSpec


def read_input(value: object, spec: InputSpec, rows: int | None, json: bool = False) -> Column:
    """One request's value as a column. This is the authority on what a value may be."""
    kind = spec.type
    if rows is None or spec.shared:
        if not kind.numeric:
            column: Column = [_texts(value, kind, json)]
        else:
            row = tensors.read_row(value, kind, json)
            column = Ragged.from_rows([row], kind.axis) if kind.varies else row[np.newaxis]
        return concatenate([column] * (rows or 1))
    if kind.numeric:
        return tensors.read_rows(value, kind, rows, json)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected a list with one {kind.dtype} for each row, got {tensors.describe(value)}")
    if len(value) != rows:
        raise ValueError(f"expected {rows} rows, got {len(value)}")
    return [_texts(item, kind, json) for item in value]


def read_inputs(
    values: Mapping[str, object], specs: Mapping[str, InputSpec], rows: int | None, json: bool = False
) -> dict[str, Column]:
    """A caller's Python values as columns, or `RequestError`."""
    if not isinstance(values, Mapping):
        raise RequestError(Failure("bad_request", f"expected a map of the inputs {', '.join(specs)}"))
    for name in values.keys() - specs.keys():
        raise RequestError(Failure("bad_request", f'unknown input "{name}"; {suggest(str(name), specs)}'))
    columns = {}
    for name, spec in specs.items():
        try:
            if name not in values:
                raise ValueError("is missing")
            columns[name] = read_input(values[name], spec, rows, json)
        except ValueError as error:
            raise RequestError(Failure("bad_request", f"inputs.{name}: {error}")) from None
    return columns


def _texts(value: object, kind: ColumnType, json: bool) -> Any:
    if not kind.shape:
        return _text(value, kind.dtype, json)
    if not isinstance(value, list | tuple | np.ndarray):
        raise ValueError(f"expected a list of texts, got {tensors.describe(value)}")
    if kind.shape[0] not in (-1, len(value)):
        raise ValueError(f"expected {kind.shape[0]} texts, got {len(value)}")
    return [_text(item, "str", json) for item in value]


def _text(value: object, dtype: str, json: bool) -> str | bytes:
    if dtype == "str" and isinstance(value, str):
        return str(value)
    if dtype == "bytes" and isinstance(value, bytes):
        return bytes(value)
    if json and isinstance(value, str):
        try:
            return base64.b64decode(value, validate=True)
        except ValueError:
            raise ValueError("expected bytes as base64") from None
    raise ValueError(f"expected {'text' if dtype == 'str' else dtype}, got {tensors.describe(value)}")


def bulk_reader(kind: ColumnType) -> Callable[[Sequence[Any]], Column]:
    """A shortcut for `read_input` on many one-row requests of the same, usual form.

    It takes nothing that `read_input` refuses. It raises `ValueError` at anything unusual, which says only
    that the values need a closer look.
    """
    if not kind.numeric:
        return _TextReader(kind)
    return _TensorReader(kind)


class _TextReader:
    def __init__(self, kind: ColumnType) -> None:
        self._kind = kind
        self._types = {list if kind.shape else str if kind.dtype == "str" else bytes}

    def __call__(self, values: Sequence[Any]) -> Column:
        if set(map(type, values)) != self._types:
            raise ValueError
        if self._kind.shape:
            fits = self._kind.varies or set(map(len, values)) == set(self._kind.shape)
            if not (fits and set(map(type, chain.from_iterable(values))) <= {str}):
                raise ValueError
        return values


class _TensorReader:
    def __init__(self, kind: ColumnType) -> None:
        self._kind = kind
        # `struct` refuses what is no number, or no whole one that fits. It would take anything as a bool.
        self._packed = np.dtype({"f": "float64", "b": "uint8"}.get(np.dtype(kind.dtype).kind, kind.dtype))

    def __call__(self, values: Sequence[Any]) -> Column:
        kind = self._kind
        if kind.varies and kind.axis:
            raise ValueError
        try:
            forms = set(map(type, values))
            if forms == {dict} and not kind.varies:
                values = self._unwrap(values)
            elif forms != {bytes}:
                return self._from_lists(values)
            return self._from_raw(values)
        except (TypeError, KeyError, OverflowError, struct.error, msgspec.ValidationError):
            raise ValueError from None

    def _unwrap(self, values: Sequence[Any]) -> list[Any]:
        header = (self._kind.dtype, list(self._kind.shape))
        headers = msgspec.convert(list(map(itemgetter("dtype", "shape"), values)), list[tuple[str, list[int]]])
        if set(map(len, values)) != {3} or headers.count(header) != len(values):
            raise ValueError
        return list(map(itemgetter("data"), values))

    def _from_raw(self, values: Sequence[bytes]) -> Column:
        kind, size = self._kind, self._kind.row_bytes()
        if not kind.varies:
            if set(map(len, values)) != {size}:
                raise ValueError
            return tensors.from_bytes(b"".join(values), kind.dtype).reshape(len(values), *kind.shape)
        lengths, spare = np.divmod(np.fromiter(map(len, values), np.int64, len(values)), size)
        if spare.any():
            raise ValueError
        return Ragged.from_lengths(tensors.from_bytes(b"".join(values), kind.dtype).reshape(kind.shape), lengths)

    def _from_lists(self, values: Sequence[Any]) -> Column:
        kind, flat = self._kind, values
        for depth, size in enumerate(kind.shape, 1):
            if not set(map(type, flat)) <= {list, tuple} or (size != -1 and not set(map(len, flat)) <= {size}):
                raise ValueError
            if depth < len(kind.shape) or size == -1:
                flat = list(chain.from_iterable(flat))
        is_flat = kind.shape[-1:] in ((), (-1,))
        pack = struct.Struct(f"{len(flat) if is_flat else kind.shape[-1]}{self._packed.char}").pack
        packed = pack(*flat) if is_flat else b"".join(starmap(pack, flat))
        array = tensors.cast(np.frombuffer(packed, self._packed), kind.dtype)
        if kind.varies:
            return Ragged.from_lengths(array.reshape(kind.shape), list(map(len, values)))
        return array.reshape(len(values), *kind.shape)
