"""The base of the ops that are written once, as an ONNX graph, and run on whichever backend holds their input."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import onnx

from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.op import ConfigT, EngineOp, Types
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import ColumnType

Known: TypeAlias = Mapping[str, ColumnType]
#: The types of the outputs, and ONNX text that makes them.
Graph: TypeAlias = tuple[Known, str]


class TensorOp(EngineOp[ConfigT]):
    def graph(self, inputs: Known) -> Graph:
        """The text names the inputs as `ports` does. Raises `ValueError` for inputs that don't suit it."""
        raise NotImplementedError

    def ports(self, names: Iterable[str]) -> Mapping[str, str]:
        """Where the user names the inputs, ONNX's text syntax might not take those names."""
        return {name if self.inputs else f"in{at}": name for at, name in enumerate(names)}

    def model(self, inputs: Types, resources: Resources) -> Model | None:
        known = {name: kind for name, kind in inputs.items() if kind}
        for name, kind in known.items():
            if not kind.numeric:
                raise ValueError(f'"{name}" must hold numbers, but is {kind}')
        if len(known) < len(inputs):
            return None
        taken = {port: known[name] for port, name in self.ports(known).items()}
        return OnnxModel.from_text(type(self).__name__, taken, *self.graph(known))


def float_type(inputs: Known) -> str:
    """What to compute in: float32, or float64 where an input is that."""
    for name, kind in inputs.items():
        if not kind.dtype.startswith("float"):
            raise ValueError(f'"{name}" must hold floats, but is {kind}')
    return "float64" if any(kind.dtype == "float64" for kind in inputs.values()) else "float32"


def cast(name: str, dtype: str) -> str:
    return f"Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>({name})"


def constant(values: object, dtype: str) -> str:
    array = np.asarray(values, dtype)
    kind = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    shape = str(list(array.shape)) if array.ndim else ""
    return f"Constant<value = {kind}{shape} {{{', '.join(map(repr, array.ravel().tolist()))}}}>()"


def require_fixed_end(x: ColumnType) -> int:
    if not x.shape or x.shape[-1] == -1:
        raise ValueError(f'"x" must end in a dimension of fixed size, but is {x}')
    return x.shape[-1]
