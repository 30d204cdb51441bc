"""Joining tensors, and changing their type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field

from headrace.pipeline.engines.chain import Bounds
from headrace.pipeline.engines.model import Model
from headrace.pipeline.op import register
from headrace.pipeline.ops.tensor_op import Graph, Known, TensorOp, cast, constant, float_type
from headrace.schemas.columns import NUMERIC_DTYPES, ColumnType
from headrace.schemas.errors import suggest


@dataclass(frozen=True)
class CastConfig:
    dtype: str

    def __post_init__(self) -> None:
        if self.dtype not in NUMERIC_DTYPES:
            raise ValueError(f'unknown type "{self.dtype}"; {suggest(self.dtype, NUMERIC_DTYPES)}')


@register("cast")
class Cast(TensorOp[CastConfig]):
    inputs = ("x",)
    per_position = True

    def graph(self, inputs: Known) -> Graph:
        return {"y": ColumnType(self.config.dtype, inputs["x"].shape)}, f"y = {cast('x', self.config.dtype)}"

    def bounds(self, model: Model, takes: Known) -> Mapping[str, Bounds]:
        return _narrowed(takes, self.config.dtype)


@dataclass(frozen=True)
class ConcatConfig:
    dtype: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            CastConfig(self.dtype)


@register("concat")
class Concat(TensorOp[ConcatConfig]):
    """Its inputs, in the order of `reads`, along the last dimension. A scalar counts as one value."""

    per_position = True

    def graph(self, inputs: Known) -> Graph:
        shapes = [kind.shape or (1,) for kind in inputs.values()]
        if len({shape[:-1] for shape in shapes}) > 1 or any(shape[-1] == -1 for shape in shapes):
            raise ValueError(f"only the last dimension may differ, and it must be fixed: {_listing(inputs)}")
        if len(dtypes := {kind.dtype for kind in inputs.values()}) > 1 and not self.config.dtype:
            raise ValueError(f"its inputs differ in type, so give it a dtype: {_listing(inputs)}")
        dtype, lines = self.config.dtype or dtypes.pop(), ["last = Constant<value_ints = [-1]>()"]
        for port, name in (ports := self.ports(inputs)).items():
            shaped = f"Identity({port}_cast)" if inputs[name].shape else f"Unsqueeze({port}_cast, last)"
            lines += [f"{port}_cast = {cast(port, dtype)}", f"{port}_part = {shaped}"]
        lines.append(f"y = Concat<axis = -1>({', '.join(f'{port}_part' for port in ports)})")
        return {"y": ColumnType(dtype, (*shapes[0][:-1], sum(shape[-1] for shape in shapes)))}, "\n".join(lines)

    def bounds(self, model: Model, takes: Known) -> Mapping[str, Bounds]:
        return _narrowed(takes, self.config.dtype) if self.config.dtype else {}


@dataclass(frozen=True)
class WeightedAverageConfig:
    weights: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = field(default_factory=dict)


@register("weighted_average")
class WeightedAverage(TensorOp[WeightedAverageConfig]):
    per_position = True

    def graph(self, inputs: Known) -> Graph:
        dtype, weights = float_type(inputs), self.config.weights or dict.fromkeys(inputs, 1.0)
        if len(shapes := {kind.shape for kind in inputs.values()}) > 1:
            raise ValueError(f"its inputs must be of one shape: {_listing(inputs)}")
        if weights.keys() != inputs.keys():
            raise ValueError(f"weights must name exactly its inputs: {', '.join(inputs)}")
        total, lines = np.sum(list(weights.values())), []
        for port, name in (ports := self.ports(inputs)).items():
            lines += [f"{port}_cast = {cast(port, dtype)}", f"{port}_share = {constant(weights[name] / total, dtype)}"]
            lines.append(f"{port}_part = Mul({port}_cast, {port}_share)")
        lines.append(f"y = Sum({', '.join(f'{port}_part' for port in ports)})")
        return {"y": ColumnType(dtype, shapes.pop())}, "\n".join(lines)


def _narrowed(takes: Known, dtype: str) -> dict[str, Bounds]:
    """Engines give anything at all for a value that an integer type can't hold."""
    if not dtype.startswith(("int", "uint")):
        return {}
    held, bounds = np.iinfo(dtype), {}
    for name, kind in takes.items():
        least, most = held.min, held.max
        if kind.dtype.startswith("float"):
            # The nearest floats that lose only their fraction.
            with np.errstate(over="ignore"):
                ends = np.array([least - 1.0, most + 1.0], kind.dtype)
            least, most = np.nextafter(ends, np.zeros_like(ends))
            least = ends[0] if float(ends[0]) == held.min else least
        if not np.can_cast(kind.dtype, dtype):
            bounds[name] = Bounds(least, most, f"holds a value that does not fit {dtype}")
    return bounds


def _listing(inputs: Known) -> str:
    return ", ".join(f'"{name}" is {kind}' for name, kind in inputs.items())
