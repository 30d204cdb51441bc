"""From a model's scores to probabilities and decisions."""

from dataclasses import dataclass

import numpy as np
from pydantic import FiniteFloat

from headrace.pipeline.op import register
from headrace.pipeline.ops.tensor_op import Graph, Known, TensorOp, cast, constant, float_type, require_fixed_end
from headrace.schemas.columns import ColumnType
from headrace.schemas.service.section import Count


@register("softmax")
class Softmax(TensorOp[None]):
    inputs = ("x",)
    per_position = True

    def graph(self, inputs: Known) -> Graph:
        x, dtype = inputs["x"], float_type(inputs)
        require_fixed_end(x)
        return {"y": ColumnType(dtype, x.shape)}, f"X = {cast('x', dtype)} y = Softmax<axis = -1>(X)"


@register("sigmoid")
class Sigmoid(TensorOp[None]):
    inputs = ("x",)
    per_position = True

    def graph(self, inputs: Known) -> Graph:
        # ONNX Runtime's Sigmoid is good to an absolute 1e-7, which would make all small probabilities tie.
        body = f"""
            X = {cast("x", dtype := float_type(inputs))}
            one = {constant(1, dtype)}
            negated = Neg(X)
            odds = Exp(negated)
            total = Add(one, odds)
            y = Div(one, total)
        """
        return {"y": ColumnType(dtype, inputs["x"].shape)}, body


@dataclass(frozen=True)
class TopKConfig:
    k: Count


@register("top_k")
class TopK(TensorOp[TopKConfig]):
    """The largest along the last dimension, largest first."""

    inputs = ("x",)
    outputs = ("values", "indices")
    per_position = True
    tied = ("indices",)

    def graph(self, inputs: Known) -> Graph:
        x, dtype, k = inputs["x"], float_type(inputs), self.config.k
        if k > (size := require_fixed_end(x)):
            raise ValueError(f'k is {k}, but "x" has only {size} values')
        shape = (*x.shape[:-1], k)
        # TopK puts NaN anywhere. As in PyTorch it comes first here, where it is seen.
        body = f"""
            X = {cast("x", dtype)}
            k = Constant<value_ints = [{k}]>()
            top = {constant(np.inf, dtype)}
            missing = IsNaN(X)
            ranks = Where(missing, top, X)
            largest, indices = TopK<axis = -1>(ranks, k)
            values = GatherElements<axis = -1>(X, indices)
        """
        return {"values": ColumnType(dtype, shape), "indices": ColumnType("int64", shape)}, body


@dataclass(frozen=True)
class ThresholdConfig:
    at_least: FiniteFloat | None = None
    below: FiniteFloat | None = None

    def __post_init__(self) -> None:
        if self.at_least is None and self.below is None:
            raise ValueError("give at_least, below or both")
        if self.at_least is not None and self.below is not None and self.below <= self.at_least:
            raise ValueError("no value is both at_least and below these")


@register("threshold")
class Threshold(TensorOp[ThresholdConfig]):
    """Whether each value lies in the range. NaN does not."""

    inputs = ("x",)
    per_position = True

    def graph(self, inputs: Known) -> Graph:
        x = inputs["x"]
        dtype = "float32" if x.dtype in ("float16", "float32") else "float64"
        bounds = {"GreaterOrEqual": self.config.at_least, "Less": self.config.below}
        tests = {test: bound for test, bound in bounds.items() if bound is not None}
        lines = [
            f"{test}_bound = {constant(bound, dtype)} is{test} = {test}(X, {test}_bound)"
            for test, bound in tests.items()
        ]
        last = "And(isGreaterOrEqual, isLess)" if len(tests) > 1 else f"Identity(is{next(iter(tests))})"
        return {"y": ColumnType("bool", x.shape)}, "\n".join([f"X = {cast('x', dtype)}", *lines, f"y = {last}"])
