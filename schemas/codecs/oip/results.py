"""Open Inference Protocol replies."""

import math
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from headrace.schemas.codecs.native.results import Answers, note_failures
from headrace.schemas.codecs.oip.requests import DATATYPES
from headrace.schemas.columns import Array, Column, Indices, Ragged, take, type_of
from headrace.schemas.errors import Failure, RequestError
from headrace.schemas.requests import Requests
from headrace.schemas.tensors import json_numbers

_DATATYPE_OF = {dtype: datatype for datatype, dtype in DATATYPES.items()}
_CONTENT = {
    kind: msgspec.Raw(b'{"content_type":"%s"}' % content)
    for kind, content in {"numbers": b"np", "str": b"str", "bytes": b"base64"}.items()
}
_encode = msgspec.json.Encoder().encode


class _Output(msgspec.Struct, gc=False):
    name: str
    shape: tuple[int, ...]
    datatype: str
    parameters: Any
    data: list[Any]


class _Reply(msgspec.Struct, gc=False):
    model_name: str
    model_version: str | None
    id: str
    parameters: Any
    outputs: Any


def encode_oip_error(requests: Requests, at: int, endpoint: str, variant: str, failure: Failure) -> bytes:
    name = ((requests.echoes and requests.echoes[at]) or endpoint).partition("/")[0]
    parameters = {"variant": variant, "code": failure.code}
    error = str(RequestError(failure))
    return _encode({"model_name": name, "id": requests.ids[at], "parameters": parameters, "error": error})


class OipEncoder:
    def __init__(
        self, outputs: Iterable[str], endpoint: str, variant: str, models: Mapping[str, str], tables: Mapping[str, str]
    ) -> None:
        self._names = list(outputs)
        self._endpoint = endpoint
        self._variant = variant
        self._version = next(iter(models.values())) if len(models) == 1 else None
        self._parameters = {"variant": variant, "models": models} | ({"tables": tables} if tables else {})

    def encode(self, requests: Requests, answers: Answers) -> list[bytes | None]:
        note_failures(requests, answers)
        results = np.empty(len(requests.ids), object)
        if len(rows := np.flatnonzero(~np.isin(requests.owners[answers.rows], list(requests.failures)))):
            places, starts = np.unique(requests.owners[answers.rows[rows]], return_index=True)
            replies = self._replies(requests, answers, rows, places, np.append(starts, len(rows)))
            results[places] = np.fromiter(map(_encode, replies), object, len(places))
        for at, failure in requests.failures.items():
            results[at] = encode_oip_error(requests, at, self._endpoint, self._variant, failure)
        encoded: list[bytes | None] = results.tolist()
        return encoded

    def _replies(
        self, requests: Requests, answers: Answers, rows: Indices, places: Indices, bounds: Indices
    ) -> list[_Reply]:
        """For the requests at `places`, each of which has the `rows` between two `bounds`."""
        outputs = zip(*(_outputs(name, take(answers.columns[name], rows), bounds) for name in self._names), strict=True)
        asked = take(requests.echoes, places) if requests.echoes else [None] * len(places)
        known = {model: (model or self._endpoint).partition("/") for model in set(asked)}
        names, versions = [known[one][0] for one in asked], [known[one][2] or self._version for one in asked]
        parameters = self._parameters | {"batch": answers.timings.batch}
        common = repeat(msgspec.Raw(_encode(parameters)))
        replies = list(map(_Reply, names, versions, take(requests.ids, places), common, outputs))
        by_place = dict(zip(places.tolist(), replies, strict=True)) if requests.shaped or answers.defaults else {}
        for at, request in requests.shaped.items():
            if request.outputs and request.outputs != self._names and (reply := by_place.get(at)):
                reply.outputs = [reply.outputs[self._names.index(name)] for name in dict.fromkeys(request.outputs)]
        defaults: dict[int, set[str]] = {}
        for row, tables in answers.defaults.items():
            defaults.setdefault(int(requests.owners[row]), set()).update(tables)
        for at in defaults.keys() & by_place.keys():
            by_place[at].parameters = parameters | {"defaults": sorted(defaults[at])}
        return replies


def _outputs(name: str, column: Column, bounds: Indices) -> Iterable[_Output]:
    counts, spans = np.diff(bounds).tolist(), map(slice, bounds.tolist(), bounds[1:].tolist())
    if isinstance(column, Ragged):
        return (_varying(name, take(column, np.arange(span.start, span.stop))) for span in spans)
    if not isinstance(column, np.ndarray):
        kind = type_of(column)
        return (_texts(name, column[span], kind.dtype, bool(kind.shape)) for span in spans)
    shapes = {count: (count, *(column.shape[1:] or (1,))) for count in set(counts)}
    ends = (bounds * math.prod(column.shape[1:])).tolist()
    data = map(_numbers(column).__getitem__, map(slice, ends, ends[1:]))
    datatype = repeat(_DATATYPE_OF[column.dtype.name])
    return map(_Output, repeat(name), map(shapes.__getitem__, counts), datatype, repeat(_CONTENT["numbers"]), data)


def _varying(name: str, rows: Ragged) -> _Output:
    parameters: Any = _CONTENT["numbers"]
    if len(set(rows.lengths.tolist())) == 1:
        array = np.stack(list(rows))
    else:
        array, parameters = rows.values, {"content_type": "np", "offsets": rows.offsets.tolist()}
    return _Output(name, array.shape, _DATATYPE_OF[array.dtype.name], parameters, _numbers(array))


def _texts(name: str, rows: Any, dtype: str, nested: bool) -> _Output:
    if not nested:
        return _Output(name, (len(rows), 1), "BYTES", _CONTENT[dtype], rows)
    flat, lengths = [text for row in rows for text in row], list(map(len, rows))
    if len(set(lengths)) == 1:
        return _Output(name, (len(rows), lengths[0]), "BYTES", _CONTENT[dtype], flat)
    parameters = {"content_type": "str", "offsets": np.cumsum([0, *lengths]).tolist()}
    return _Output(name, (len(flat), 1), "BYTES", parameters, flat)


def _numbers(array: Array) -> list[Any]:
    """MLServer reads null as NaN. It would write an infinity as null too, but reads one that is spelt out."""
    numbers: list[Any] = json_numbers(array.ravel(), nan=None)
    return numbers
