"""Tensor ops. Each is written once, as an ONNX graph, and runs on whichever backend holds its input."""

from collections.abc import Mapping

from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.op import EngineOp, Types, register
from headrace.pipeline.resources import Resources
from headrace.schemas.columns import ColumnType


class TensorOp(EngineOp):
    """Takes floats as `x` and gives `y`. It computes in float32, or in float64 where `x` is that."""

    def graph(self, inputs: Mapping[str, ColumnType]) -> tuple[tuple[int, ...], str]:
        """One row's shape in `y`, and ONNX text that makes `y` from `X`, which is `x` as type `$FLOAT`."""
        raise NotImplementedError

    def model(self, inputs: Types, resources: Resources) -> Model | None:
        known = {name: kind for name, kind in inputs.items() if kind}
        if len(known) < len(inputs):
            return None
        if not known["x"].dtype.startswith("float"):
            raise ValueError(f'"x" must hold floats, but is {known["x"]}')
        shape, body = self.graph(known)
        dtype, code = ("float64", "11") if known["x"].dtype == "float64" else ("float32", "1")
        body = f"X = Cast<to = $FLOAT>(x)\n{body}".replace("$FLOAT", code)
        return OnnxModel.from_text(type(self).__name__, known, {"y": ColumnType(dtype, shape)}, body)


@register("mean_pool")
class MeanPool(TensorOp):
    """The mean of a row's vectors, over the positions where `mask` is not zero."""

    inputs = ("x", "mask")

    def graph(self, inputs: Mapping[str, ColumnType]) -> tuple[tuple[int, ...], str]:
        x, mask = inputs["x"], inputs["mask"]
        if len(x.shape) != 2 or x.shape[1] == -1 or not mask.numeric or mask.shape != x.shape[:1]:
            raise ValueError(f'"x" must be [length, width] and "mask" [length], but they are {x} and {mask}')
        # Where, not a product: whatever a model left at a padded position, even NaN, must not count.
        return (
            x.shape[1:],
            """
            positions = Constant<value_ints = [1]>()
            last = Constant<value_ints = [2]>()
            zero32 = Constant<value_float = 0.0>()
            one32 = Constant<value_float = 1.0>()
            zero = Cast<to = $FLOAT>(zero32)
            one = Cast<to = $FLOAT>(one32)
            flat = Cast<to = 9>(mask)
            real = Unsqueeze(flat, last)
            kept = Where(real, X, zero)
            total = ReduceSum<keepdims = 0>(kept, positions)
            ones = Cast<to = $FLOAT>(real)
            count = ReduceSum<keepdims = 0>(ones, positions)
            divisor = Max(count, one)
            y = Div(total, divisor)
        """,
        )


@register("normalize")
class Normalize(TensorOp):
    """Scales the last dimension to length 1. A vector of zeros stays zeros."""

    inputs = ("x",)
    per_position = True

    def graph(self, inputs: Mapping[str, ColumnType]) -> tuple[tuple[int, ...], str]:
        x = inputs["x"]
        if not x.shape or x.shape[-1] == -1:
            raise ValueError(f'"x" must end in a dimension of fixed size, but is {x}')
        # Scaling by the largest value first keeps the squares from overflowing or vanishing.
        return (
            x.shape,
            """
            tiny32 = Constant<value_float = 1e-30>()
            tiny = Cast<to = $FLOAT>(tiny32)
            sizes = Abs(X)
            largest = ReduceMax<axes = [-1]>(sizes)
            scale = Max(largest, tiny)
            scaled = Div(X, scale)
            norm = ReduceL2<axes = [-1]>(scaled)
            divisor = Max(norm, tiny)
            y = Div(scaled, divisor)
        """,
        )
