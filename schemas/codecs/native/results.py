"""Result messages: encoded many at a time from columns, and decoded one at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, repeat
from typing import Any

import msgspec
import numpy as np

from headrace.schemas.columns import Array, Column, Columns, Indices, Ragged, take
from headrace.schemas.errors import Failure
from headrace.schemas.requests import UNDECODABLE, Request, Requests
from headrace.schemas.tensors import Tensor, from_tensor, json_numbers, to_tensor, wire_dtype
from headrace.schemas.timings import Timings, by_node

#: By whether the message is JSON.
ENCODERS = (msgspec.msgpack.Encoder().encode, msgspec.json.Encoder().encode)
_STAMPED_ROWS = 128


class Result(msgspec.Struct, omit_defaults=True, gc=False):
    """The answer to one request. It has either `outputs` or `error`."""

    id: str
    variant: str
    batch: str | None = None
    models: dict[str, str] | None = None
    outputs: Any = None
    error: Failure | None = None
    timings: Timings | None = None
    tables: dict[str, str] | None = None
    #: The tables that were down, so that it was made from defaults.
    defaults: list[str] | None = None


@dataclass(frozen=True)
class Answers:
    """What running a batch of `Requests` gave."""

    columns: Columns
    #: The rows that `columns` hold, in order: those that did not fail.
    rows: Indices
    failures: Mapping[int, Failure]
    timings: Timings
    #: For each traced request, by its first row, each node's summary.
    summaries: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    #: By row, the tables for which it got defaults.
    defaults: Mapping[int, set[str]] = field(default_factory=dict)

    @cached_property
    def trace(self) -> Timings:
        """Every traced result repeats this, so it has one entry a node however many pieces there were."""
        return msgspec.structs.replace(self.timings, ops=by_node(self.timings.ops))


def note_failures(requests: Requests, answers: Answers) -> None:
    """A request fails with its first row that did."""
    for row in sorted(answers.failures):
        index, failure = int(requests.owners[row]), answers.failures[row]
        if index in requests.shaped and requests.shaped[index].rows:
            failure = msgspec.structs.replace(failure, row=row - int(requests.owners.searchsorted(index)))
        requests.failures.setdefault(index, failure)


def outputs_struct(names: Iterable[str]) -> Any:
    """It takes a value for each name, in order, and is encoded as a map."""
    fields = {f"output_{index}": name for index, name in enumerate(names)}
    return msgspec.defstruct("Outputs", list(fields), rename=fields, gc=False)


class ResultEncoder:
    """Encodes the results of one variant."""

    def __init__(
        self, outputs: Iterable[str], variant: str, models: Mapping[str, str], tables: Mapping[str, str]
    ) -> None:
        self._names = list(outputs)
        self._outputs = outputs_struct(self._names)
        self._variant = variant
        self._models = dict(models)
        self._tables = dict(tables) or None

    def encode(self, requests: Requests, answers: Answers) -> list[Any]:
        note_failures(requests, answers)
        owners = requests.owners[answers.rows]
        for row in answers.defaults:
            requests.shaped.setdefault(int(requests.owners[row]), Request(None))
        if not requests.failures and not requests.shaped and len(set(requests.json)) == 1:
            return self._plain(requests.ids, answers.columns, answers.timings.batch, requests.json[0])

        plain, encodings = np.ones(len(requests.ids), bool), np.frombuffer(bytes(requests.json), bool)
        plain[[*requests.failures, *requests.shaped]] = False

        def plain_ones(json: bool) -> list[bytes]:
            if not (wanted := plain & (encodings == json)).any():
                return []
            rows = np.flatnonzero(wanted[owners])
            columns = {name: take(column, rows) for name, column in answers.columns.items()}
            return self._plain(list(compress(requests.ids, wanted.tobytes())), columns, answers.timings.batch, json)

        usual = bool(2 * encodings.sum() > len(encodings))
        odd = dict(zip(np.flatnonzero(plain & (encodings != usual)).tolist(), plain_ones(not usual), strict=True))
        for index in requests.shaped.keys() - requests.failures.keys():
            odd[index] = self._shaped(requests, index, answers, np.arange(*owners.searchsorted([index, index + 1])))
        for index, failure in requests.failures.items():
            odd[index] = encode_error(requests.ids[index], self._variant, failure, requests.json[index])
        return _spliced(plain_ones(usual), odd)

    def _plain(self, ids: list[str], columns: Columns, batch: str, json: bool) -> list[bytes]:
        if len(ids) < _STAMPED_ROWS or not all(isinstance(one, np.ndarray) for one in columns.values()):
            return self._each(ids, columns, batch, json)
        return (self._stamped_json if json else self._stamped_msgpack)(ids, columns, batch)

    def _stamped_json(self, ids: list[str], columns: Columns, batch: str) -> list[bytes]:
        """These results differ only in their ids and their tensors' numbers, and JSON never holds a zero byte."""
        encode, own = ENCODERS[True], [columns[name] for name in self._names]
        tensors = (Tensor(column.dtype.name, column.shape[1:], msgspec.Raw(b"[\0]")) for column in own)
        (form,) = self._results([msgspec.Raw(b"\0")], [self._outputs(*tensors)], batch, True)
        numbers = (encode(json_numbers(column.reshape(len(ids), -1)))[2:-2].split(b"],[") for column in own)
        constant = map(repeat, form.split(b"\0"))
        parts = [part for varying in (map(encode, ids), *numbers) for part in (next(constant), varying)]
        return list(map(b"".join, zip(*parts, next(constant), strict=False)))

    def _stamped_msgpack(self, ids: list[str], columns: Columns, batch: str) -> list[bytes]:
        """These results differ only in their ids and their tensors' bytes.

        Encoding a row of zero bits and a row of one bits shows where those bytes lie.
        """
        encode = ENCODERS[False]
        data = {name: _row_bytes(columns[name]) for name in self._names}
        samples = {
            name: np.array([[0], [255]], np.uint8)
            .repeat(data[name].shape[1], 1)
            .view(one.dtype)
            .reshape(2, *one.shape[1:])
            for name, one in columns.items()
        }
        zeros, ones = self._each(["", ""], samples, batch, False)
        head, _, tail = zeros.partition(encode(""))
        places = np.flatnonzero(np.frombuffer(tail, np.uint8) != np.frombuffer(ones[-len(tail) :], np.uint8))
        # Ids of one length, as UUIDs are, can be stamped too.
        text, width = "".join(ids), len(ids[0])
        is_even = len(text) == width * len(ids) and text.isascii() and max(map(len, ids)) == width
        start = head + encode(ids[0]) if is_even else b""
        stamped = np.tile(np.frombuffer(start + tail, np.uint8), (len(ids), 1))
        for rows in data.values():
            if size := rows.shape[1]:
                first, places = len(start) + places[0], places[size:]
                stamped[:, first : first + size] = rows
        if not is_even:
            return list(map(b"".join, zip(repeat(head), map(encode, ids), _split(stamped))))
        stamped[:, len(start) - width : len(start)] = np.frombuffer(text.encode(), np.uint8).reshape(len(ids), width)
        return _split(stamped)

    def _each(self, ids: list[str], columns: Columns, batch: str, json: bool) -> list[bytes]:
        outputs = map(self._outputs, *(_each_row(columns[name], json) for name in self._names))
        return self._results(ids, outputs, batch, json)

    def _results(self, ids: list[Any], outputs: Iterable[Any], batch: str, json: bool) -> list[bytes]:
        tables = [repeat(None), repeat(None), repeat(self._tables)] if self._tables else []
        results = map(Result, ids, repeat(self._variant), repeat(batch), repeat(self._models), outputs, *tables)
        return list(map(ENCODERS[json], results))

    def _shaped(self, requests: Requests, index: int, answers: Answers, rows: Indices) -> bytes:
        request, json = requests.shaped[index], requests.json[index]
        outputs = {}
        for name in self._names if request.outputs is None else dict.fromkeys(request.outputs):
            column = take(answers.columns[name], rows)
            outputs[name] = _all_rows(column, json) if request.rows else next(iter(_each_row(column, json)))
        own_id = requests.ids[index]
        timings = None
        if request.trace:
            # A trace holds nothing of another caller's request.
            own = answers.summaries.get(int(answers.rows[rows[0]]), {})
            ops = [msgspec.structs.replace(op, summary=own.get(op.name)) for op in answers.trace.ops]
            timings = msgspec.structs.replace(answers.trace, ids=[own_id], ops=ops)
        own_rows = answers.rows[rows].tolist() if answers.defaults else ()
        defaults = sorted({table for row in own_rows for table in answers.defaults.get(row, ())}) or None
        result = Result(
            own_id, self._variant, answers.timings.batch, self._models, outputs, None, timings, self._tables, defaults
        )
        return ENCODERS[json](result)


def encode_error(name: str, variant: str, failure: Failure, json: bool) -> bytes:
    return ENCODERS[json](Result(name, variant, error=failure))


def _spliced(usual: list[bytes], odd: Mapping[int, bytes]) -> list[bytes]:
    """`odd` at their places, and `usual` in order around them."""
    messages: list[bytes] = []
    for before, place in enumerate(sorted(odd)):
        messages += usual[len(messages) - before : place - before]
        messages.append(odd[place])
    messages += usual[len(messages) - len(odd) :]
    return messages


def _each_row(column: Column, json: bool) -> Iterable[Any]:
    if isinstance(column, Ragged):
        return map(to_tensor, column, repeat(json))
    if not isinstance(column, np.ndarray):
        return list(column)
    data = json_numbers(column.reshape(len(column), -1)) if json else _split(_row_bytes(column))
    return map(Tensor, repeat(column.dtype.name), repeat(column.shape[1:]), data)


def _row_bytes(column: Array) -> Array:
    return np.ascontiguousarray(column, column.dtype.newbyteorder("<")).reshape(len(column), -1).view(np.uint8)


def _split(rows: Array) -> list[bytes]:
    split: list[bytes] = rows.view(f"V{rows.shape[1]}").ravel().tolist() if rows.size else [b""] * len(rows)
    return split


def _all_rows(column: Column, json: bool) -> Any:
    if isinstance(column, Ragged) and len(set(column.lengths.tolist())) == 1:
        column = np.stack(list(column))
    return to_tensor(column, json) if isinstance(column, np.ndarray | Ragged) else column


#: What `decode_result` raises for a message that is not a result.
UNREADABLE = (*UNDECODABLE, ValueError, KeyError, AttributeError)
_decode = msgspec.msgpack.Decoder(Result).decode


def decode_result(value: bytes) -> Result:
    """A msgpack result, with its tensors as arrays."""
    result = _decode(value)
    for name, output in (result.outputs or {}).items():
        if type(output) is dict and len(output) == 3:
            result.outputs[name] = np.ndarray(output["shape"], wire_dtype(output["dtype"]), output["data"])
        elif type(output) is dict:
            result.outputs[name] = from_tensor(msgspec.convert(output, Tensor), json=False)
    return result


def result_as_json(result: Result) -> bytes:
    """A decoded result, as the worker would have written it for a JSON request."""
    outputs = result.outputs and {
        name: to_tensor(output, json=True) if isinstance(output, np.ndarray | Ragged) else output
        for name, output in result.outputs.items()
    }
    return msgspec.json.encode(msgspec.structs.replace(result, outputs=outputs))
