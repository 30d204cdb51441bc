"""Open Inference Protocol requests, rewritten as Headrace's own and then decoded as those."""

import base64
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import msgspec

from headrace.schemas.codecs.native.request_decoder import RequestDecoder
from headrace.schemas.errors import Failure, suggest
from headrace.schemas.parsing import explain, parse_all
from headrace.schemas.requests import UNDECODABLE, Id, Messages, Request, Requests, is_json
from headrace.schemas.service.workflow_spec import InputSpec

DATATYPES = {
    **{f"{kind}{bits}": f"{kind}{bits}".lower() for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
}

_Name = Annotated[str, msgspec.Meta(max_length=200)]
_Shape = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=32)]
_NOT_JSON = Failure("bad_request", "the message is not a JSON object with no BOM")
_KEPT_LAYOUTS = 1024
#: By the request's content type and the input's dtype. In JSON, bytes are taken to be base64 already.
_CONVERSIONS: dict[tuple[str | None, str], Callable[[str], Any]] = {
    ("str", "bytes"): str.encode,
    ("base64", "str"): lambda text: base64.b64decode(text, validate=True).decode(),
}


class _Parameters(msgspec.Struct, gc=False):
    content_type: str | None = None


class _Input(msgspec.Struct, gc=False):
    name: _Name
    datatype: _Name
    shape: _Shape
    data: Any
    parameters: _Parameters | None = None


class _WantedOutput(msgspec.Struct, gc=False):
    name: str


class _Request(msgspec.Struct, gc=False):
    inputs: list[_Input]
    id: Id | None = None
    outputs: list[_WantedOutput] | None = None
    parameters: _Parameters | None = None


class _Named(msgspec.Struct):
    id: Id | None = None


class _InputSource(NamedTuple):
    """How one of the workflow's inputs is filled from the request's."""

    name: str
    place: int
    spec: InputSpec
    #: As Headrace's own request would give it.
    shape: tuple[int, ...]
    size: int
    #: Its flat data will do as it is.
    is_vector: bool
    #: MLServer writes NaN as null.
    has_floats: bool


_DECODERS = [msgspec.json.Decoder(_Request).decode] * 2
_header = attrgetter("name", "datatype", "shape")


class OipDecoder(RequestDecoder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._layout = lru_cache(_KEPT_LAYOUTS)(self._lay_out)

    def _begin(
        self, given: Messages, messages: list[Request], json: list[bool], failed: dict[int, Failure]
    ) -> Requests:
        batch = super()._begin(given, messages, [True] * len(json), failed)
        if given.labels:
            keys, batch.echoes = map(list, zip(*given.labels, strict=True))
            batch.ids = [key or own for key, own in zip(keys, batch.ids, strict=True)]
        return batch

    def _parse(self, values: Sequence[bytes | None]) -> tuple[list[Request], list[bool], dict[int, Failure]]:
        messages, json, errors = parse_all(values, _DECODERS)
        failures = {at: self._explain_oip(values[at], error) for at, error in errors.items()}
        for at, message in enumerate(messages):
            try:
                messages[at] = self._rewrite(message) if message else self._salvage(values[at], True)
            except ValueError as error:
                messages[at], failures[at] = Request(None, message.id), Failure("bad_request", str(error))
        return messages, json, failures

    def _explain_oip(self, value: bytes | None, error: Exception) -> Failure:
        failure = explain(value, error, self._limits)
        return _NOT_JSON if value and not is_json(value) and failure.code == "bad_request" else failure

    def _salvage(self, value: bytes | None, json: bool) -> Request:
        with suppress(*UNDECODABLE):
            return Request(None, msgspec.json.decode(value or b"", type=_Named).id)
        return Request(None)

    def _rewrite(self, message: _Request) -> Any:
        rows, slots = self._layout(tuple(map(_header, message.inputs)))
        values = []
        for slot in slots:
            data = message.inputs[slot.place].data
            if type(data) is not list or len(data) != slot.size or (data and type(data[0]) is list):
                data = _flattened(data, slot)
            if slot.has_floats and None in data:
                data = [math.nan if number is None else number for number in data]
            values.append(data if slot.is_vector else _shaped(data, slot, message))
        if rows is None and not message.outputs:
            return self._plain(self._inputs(*values), message.id)
        outputs = [output.name for output in message.outputs] if message.outputs else None
        return Request(self._inputs(*values), message.id, rows, outputs)

    def _lay_out(self, headers: Sequence[tuple[str, str, tuple[int, ...]]]) -> tuple[int | None, list[_InputSource]]:
        """The request's rows, unless it has one, and a slot for each of the workflow's inputs."""
        specs, names = self._workflow.inputs, [name for name, _, _ in headers]
        # MLServer's runtimes take a lone input whatever its name.
        names = list(specs) if len(specs) == len(names) == 1 else names
        for name in set(names) - specs.keys():
            raise ValueError(f'unknown input "{name}"; {suggest(name, specs)}')
        for name in specs:
            if names.count(name) != 1:
                raise ValueError(f"inputs.{name}: {'is given twice' if name in names else 'is missing'}")
        found = {name: _rows_of(name, spec, *headers[names.index(name)][1:]) for name, spec in specs.items()}
        counts = {rows for name, (rows, _) in found.items() if rows != 1 or not specs[name].shared} or {1}
        if len(counts) > 1 or 0 in counts:
            raise ValueError("the inputs' first dimensions must be equal, and not 0")
        slots = []
        for name, (rows, row) in found.items():
            if rows > 1 and specs[name].shared:
                raise ValueError(f"inputs.{name}: it is shared, so its first dimension must be 1")
            if rows > 1 and 0 in row:
                raise ValueError(f"inputs.{name}: several rows can't all be empty")
            spec, shape = specs[name], (rows, *row) if rows > 1 else row
            is_vector = len(shape) == 1 and spec.type.numeric
            floats = spec.dtype.startswith("float")
            slots.append(_InputSource(name, names.index(name), spec, shape, math.prod(shape), is_vector, floats))
        return (None if counts == {1} else counts.pop()), slots


def _rows_of(name: str, spec: InputSpec, datatype: str, shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """How many rows a tensor holds, and the shape of each."""
    if datatype not in (DATATYPES if spec.type.numeric else ("BYTES",)):
        wanted = f"one of {', '.join(DATATYPES)}" if spec.type.numeric else "BYTES"
        raise ValueError(f'inputs.{name}: expected the datatype {wanted}, got "{datatype}"')
    readings = [(shape[0], shape[1:])] if shape else []
    # MLServer's codecs give each scalar a dimension of 1. A lone row may come with no first dimension.
    readings += [(shape[0], ()), (1, shape[:1])] if len(shape) == 2 and shape[1] == 1 else []
    readings += [(1, shape), *([(shape[0], (1,))] if len(shape) == 1 else [])]
    for rows, row in readings:
        if len(row) == len(spec.shape) and all(want in (got, -1) for want, got in zip(spec.shape, row, strict=True)):
            return rows, row
    wanted = ", ".join(map(str, ["ROWS", *spec.shape]))
    raise ValueError(f"inputs.{name}: expected the shape [{wanted}], got {list(shape)}")


def _flattened(data: Any, slot: _InputSource) -> list[Any]:
    flat = data if type(data) is list else [data]
    while flat and type(flat[0]) is list:
        if set(map(type, flat)) != {list} or len(set(map(len, flat))) != 1:
            raise ValueError(f"inputs.{slot.name}: nested lists must be of equal length")
        flat = list(chain.from_iterable(flat))
    if len(flat) != slot.size:
        raise ValueError(f"inputs.{slot.name}: its shape has {slot.size:,} values, and its data {len(flat):,}")
    return flat


def _shaped(flat: list[Any], slot: _InputSource, message: _Request) -> Any:
    if not slot.spec.type.numeric and (parameters := message.inputs[slot.place].parameters or message.parameters):
        try:
            if convert := _CONVERSIONS.get((parameters.content_type, slot.spec.dtype)):
                flat = list(map(convert, flat))
        except (TypeError, ValueError):
            raise ValueError(f"inputs.{slot.name}: expected UTF-8 text, as {parameters.content_type}") from None
    if len(slot.shape) < 2:
        return flat if slot.shape else flat[0]
    if slot.spec.type.numeric:
        return {"dtype": slot.spec.dtype, "shape": list(slot.shape), "data": flat}
    rows, length = slot.shape
    return [flat[row * length : (row + 1) * length] for row in range(rows)]
