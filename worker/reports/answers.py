"""Results of any codec, read far enough to pair a shadow's with its primary's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import msgspec
import numpy as np

from headrace.schemas.columns import Ragged
from headrace.schemas.requests import is_json
from headrace.schemas.service.service_file import EndpointSpec
from headrace.schemas.tensors import Tensor, from_tensor

#: Each is an array of numbers, or anything else that can be tested for equality. None where the request failed.
Outputs: TypeAlias = Mapping[str, Any] | None


@dataclass(frozen=True)
class ResultReader:
    """Both functions raise one of `UNREADABLE` for a message that is no result."""

    identify: Callable[[bytes], str]
    outputs: Callable[[bytes], Outputs]
    #: What identifies a result is an id, and so is no part of a payload.
    has_ids: bool = True


class _WithId(msgspec.Struct, gc=False):
    id: str


def _decode(value: bytes, kind: Any = dict[str, Any]) -> Any:
    return msgspec.json.decode(value, type=kind) if is_json(value) else msgspec.msgpack.decode(value, type=kind)


def _id(value: bytes) -> str:
    return str(_decode(value, _WithId).id)


def _native_outputs(value: bytes) -> Outputs:
    def read(output: Any) -> Any:
        if not isinstance(output, dict):
            return output
        tensor = from_tensor(msgspec.convert(output, Tensor), is_json(value))
        return tensor.values if isinstance(tensor, Ragged) else tensor

    result = _decode(value)
    return None if "error" in result else {name: read(output) for name, output in result["outputs"].items()}


def _kept_fields(added: str, value: bytes) -> str:
    fields = _decode(value)
    del fields[added]
    return repr(fields)


def _record_outputs(added: str, value: bytes) -> Outputs:
    inference = _decode(value)[added]
    return None if "error" in inference else {name: _plain(one) for name, one in inference["outputs"].items()}


def _oip_outputs(value: bytes) -> Outputs:
    result = _decode(value)
    return None if result.get("error") else {one["name"]: _plain(one["data"]) for one in result["outputs"]}


def _plain(output: Any) -> Any:
    """Nested lists declare no type. They are floats if they hold any, beside which text spells NaN or infinity."""
    flat = [output]
    while flat and all(isinstance(one, list) for one in flat):
        flat = [item for one in flat for item in one]
    if any(isinstance(one, float) for one in flat):
        return np.array([math.nan if one is None else float(one) for one in flat])
    return output


def reader_for(spec: EndpointSpec) -> ResultReader:
    if spec.codec == "record":
        added = spec.inference_field
        return ResultReader(partial(_kept_fields, added), partial(_record_outputs, added), has_ids=False)
    return ResultReader(_id, _oip_outputs if spec.codec == "oip" else _native_outputs)
