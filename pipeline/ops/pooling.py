"""From a vector for each token to one for the row."""

from headrace.pipeline.op import register
from headrace.pipeline.ops.tensor_op import Graph, Known, TensorOp, cast, constant, float_type, require_fixed_end
from headrace.schemas.columns import ColumnType


@register("mean_pool")
class MeanPool(TensorOp[None]):
    """The mean of a row's vectors, over the positions where `mask` is not zero."""

    inputs = ("x", "mask")

    def graph(self, inputs: Known) -> Graph:
        x, mask = inputs["x"], inputs["mask"]
        dtype = float_type({"x": x})
        if len(x.shape) != 2 or x.shape[1] == -1 or mask.shape != x.shape[:1]:
            raise ValueError(f'"x" must be [length, width] and "mask" [length], but they are {x} and {mask}')
        # Where, not a product: whatever a model left at a padded position, even NaN, must not count.
        body = f"""
            X = {cast("x", dtype)}
            positions = Constant<value_ints = [1]>()
            last = Constant<value_ints = [2]>()
            zero = {constant(0, dtype)}
            one = {constant(1, dtype)}
            flat = {cast("mask", "bool")}
            real = Unsqueeze(flat, last)
            kept = Where(real, X, zero)
            total = ReduceSum<keepdims = 0>(kept, positions)
            ones = {cast("real", dtype)}
            count = ReduceSum<keepdims = 0>(ones, positions)
            divisor = Max(count, one)
            y = Div(total, divisor)
        """
        return {"y": ColumnType(dtype, x.shape[1:])}, body


@register("first_token")
class FirstToken(TensorOp[None]):
    inputs = ("x",)
    per_position = True
    pad_sides = ("right",)

    def graph(self, inputs: Known) -> Graph:
        x, dtype = inputs["x"], float_type(inputs)
        if len(x.shape) != 2 or x.shape[1] == -1:
            raise ValueError(f'"x" must be [length, width], but is {x}')
        body = f"""
            first = Constant<value_int = 0>()
            picked = Gather<axis = 1>(x, first)
            y = {cast("picked", dtype)}
        """
        return {"y": ColumnType(dtype, x.shape[1:])}, body


@register("normalize")
class Normalize(TensorOp[None]):
    """Scales the last dimension to length 1. A vector of zeros stays zeros."""

    inputs = ("x",)
    per_position = True

    def graph(self, inputs: Known) -> Graph:
        x, dtype = inputs["x"], float_type(inputs)
        require_fixed_end(x)
        # Scaling by the largest value first keeps the squares from overflowing or vanishing.
        body = f"""
            X = {cast("x", dtype)}
            tiny = {constant(1e-30, dtype)}
            sizes = Abs(X)
            largest = ReduceMax<axes = [-1]>(sizes)
            scale = Max(largest, tiny)
            scaled = Div(X, scale)
            norm = ReduceL2<axes = [-1]>(scaled)
            divisor = Max(norm, tiny)
            y = Div(scaled, divisor)
        """
        return {"y": ColumnType(dtype, x.shape)}, body
