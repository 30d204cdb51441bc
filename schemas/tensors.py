"""One tensor, between its forms on the wire and an array. Every mistake is a `ValueError`."""

import base64
import functools
import math
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from headrace.schemas.columns import NUMERIC_DTYPES, Array, Column, ColumnType, Ragged, type_of

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_KINDS = {str: "text", type(None): "null", dict: "a map", list: "a list", bytes: "bytes"}


class Tensor(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A tensor that describes itself. With `offsets`, it holds rows of differing length end to end."""

    dtype: str
    shape: tuple[int, ...]
    data: Any
    offsets: list[int] | None = None
    #: The dimension that `offsets` divide.
    axis: int = 0


def describe(value: object) -> str:
    return _KINDS.get(type(value), type(value).__name__)


def cast(array: Array, dtype: str) -> Array:
    """Convert, refusing to change any value beyond rounding it to a float."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected numbers, got an array of {array.dtype.name}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        kept = np.isinf(converted) == np.isinf(array) if converted.dtype.kind == "f" else converted == array
    if not kept.all():
        raise ValueError(f"{array[~kept].flat[0]} does not fit {dtype}")
    return converted


def read_row(value: object, kind: ColumnType, json: bool = False) -> Array:
    """One row of the declared type, from any form that a tensor may take."""
    return _read(value, kind.dtype, kind.shape, json)


def read_rows(value: object, kind: ColumnType, rows: int, json: bool = False) -> Column:
    """A column of the declared type, from a value with `rows` as its first dimension."""
    if not kind.varies:
        return _read(value, kind.dtype, (rows, *kind.shape), json)
    if isinstance(value, dict) and "offsets" in value:
        value = from_tensor(_as_tensor(value), json)
    if isinstance(value, Ragged):
        if type_of(value).shape != kind.shape:
            raise ValueError(f"expected rows of shape {list(kind.shape)}, got {list(type_of(value).shape)}")
        column = Ragged(cast(value.values, kind.dtype), value.offsets, value.axis)
    elif isinstance(value, list | tuple) and value:
        column = Ragged.from_rows([read_row(row, kind, json) for row in value], kind.axis)
    else:
        column = Ragged.from_array(_read(value, kind.dtype, (rows, *kind.shape), json), kind.axis)
    if len(column) != rows:
        raise ValueError(f"expected {rows} rows, got {len(column)}")
    return column


def from_tensor(tensor: Tensor, json: bool) -> Array | Ragged:
    wire_dtype(tensor.dtype)
    if len(tensor.shape) > 32 or min(tensor.shape, default=0) < 0:
        raise ValueError("shape must be at most 32 sizes, none negative")
    array = _read(tensor.data, tensor.dtype, (math.prod(tensor.shape),), json).reshape(tensor.shape)
    if tensor.offsets is None:
        return array
    if not 0 <= tensor.axis < array.ndim:
        raise ValueError("axis must be one of the tensor's dimensions")
    return Ragged(np.moveaxis(array, tensor.axis, 0), _numbers(tensor.offsets, "int64", json), tensor.axis)


def to_tensor(value: Array | Ragged, json: bool) -> Tensor:
    if isinstance(value, Ragged):
        joined = to_tensor(np.moveaxis(value.values, 0, value.axis), json)
        return msgspec.structs.replace(joined, offsets=value.offsets.tolist(), axis=value.axis)
    value = np.asarray(value, value.dtype.newbyteorder("<"))
    return Tensor(value.dtype.name, value.shape, json_numbers(value.ravel()) if json else value.tobytes())


def json_numbers(array: Array, nan: str | None = "NaN") -> Any:
    """Nested lists, with the floats that JSON lacks as text."""
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        spelt = array.astype(object)
        spelt[np.isnan(array)] = nan
        spelt[array == math.inf] = "Infinity"
        spelt[array == -math.inf] = "-Infinity"
        return spelt.tolist()
    return array.tolist()


@functools.cache
def wire_dtype(name: str) -> np.dtype[Any]:
    if name not in NUMERIC_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(NUMERIC_DTYPES)}")
    return np.dtype(np.dtype(name).newbyteorder("<").str)


def from_bytes(data: bytes, dtype: str) -> Array:
    if dtype == "bool":
        return cast(np.frombuffer(data, np.uint8), dtype)
    return np.frombuffer(data, wire_dtype(dtype))


def _as_tensor(value: object) -> Tensor:
    try:
        return msgspec.convert(value, Tensor)
    except msgspec.ValidationError as error:
        raise ValueError(f"expected {{dtype, shape, data}}: {error}") from None


def _read(value: object, dtype: str, shape: tuple[int, ...], json: bool) -> Array:
    if isinstance(value, dict):
        tensor = _as_tensor(value)
        if tensor.offsets is not None or isinstance(tensor.data, dict):
            raise ValueError("expected {dtype, shape, data}, with data as bytes or a flat list")
        value = from_tensor(tensor, json)
    if isinstance(value, str) and json and shape:
        try:
            value = base64.b64decode(value, validate=True)
        except ValueError:
            raise ValueError("expected numbers, got text that is not base64") from None
    if isinstance(value, bytes):
        return _from_raw(value, dtype, shape)
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _from_lists(value, dtype, json)
    if array.ndim != len(shape) or any(want not in (got, -1) for want, got in zip(shape, array.shape, strict=True)):
        if array.ndim == len(shape) == 1:
            raise ValueError(f"expected {shape[0]} values, got {len(array)}")
        if array.shape == (0,) and shape[:1] == (-1,):
            return np.empty((0, *shape[1:]), dtype)
        hint = {1: "; several rows need `rows`", -1: "; the first dimension is rows"}.get(array.ndim - len(shape), "")
        raise ValueError(f"expected the shape {list(shape)}, got {list(array.shape)}{hint}")
    return cast(array, dtype)


def _from_raw(data: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    size = abs(math.prod(shape)) * np.dtype(dtype).itemsize
    if -1 in shape and len(data) % size:
        raise ValueError(f"expected a multiple of {size} bytes, got {len(data)}")
    if -1 not in shape and len(data) != size:
        raise ValueError(f"expected {size} bytes of {dtype}, got {len(data)}")
    return from_bytes(data, dtype).reshape(shape)


def _from_lists(value: object, dtype: str, json: bool) -> Array:
    flat: list[Any] = [value]
    shape: list[int] = []
    while flat and isinstance(flat[0], list | tuple | np.ndarray):
        if len(shape) == 32:
            raise ValueError("lists are nested more than 32 deep")
        if not all(isinstance(item, list | tuple | np.ndarray) and len(item) == len(flat[0]) for item in flat):
            raise ValueError("nested lists must be of equal length")
        shape.append(len(flat[0]))
        flat = list(chain.from_iterable(item.tolist() if isinstance(item, np.ndarray) else item for item in flat))
    return _numbers(flat, dtype, json).reshape(shape)


def _numbers(flat: list[Any], dtype: str, json: bool) -> Array:
    kinds = set(map(type, flat))
    if not kinds <= {int, float, bool}:
        flat = [_number(item, json) for item in flat]
        kinds = set(map(type, flat))
    try:
        if np.dtype(dtype).kind in "fb":
            return cast(np.array(flat, np.float64), dtype)
        if float in kinds:
            # Going through float64 would round the large integers beside them.
            if fractions := [item for item in flat if isinstance(item, float) and not item.is_integer()]:
                raise ValueError(f"{fractions[0]} does not fit {dtype}")
            flat = list(map(int, flat))
        return np.array(flat, dtype)
    except OverflowError:
        raise ValueError(f"a value does not fit {dtype}") from None


def _number(item: object, json: bool) -> float:
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, int | float):
        return item
    if json and isinstance(item, str) and item in _NON_FINITE:
        return _NON_FINITE[item]
    raise ValueError(f"expected a number, got {describe(item)}")
