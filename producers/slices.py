"""The results of a request's slices, as one."""

from collections.abc import Sequence

import msgspec
import numpy as np

from headrace.schemas.codecs.native.results import Result
from headrace.schemas.columns import Column, Ragged, concatenate
from headrace.schemas.errors import Failure, RequestError


def merge(name: str, results: Sequence[Result]) -> Result:
    last = results[-1]
    if any(
        (result.variant, result.models, result.tables) != (last.variant, last.models, last.tables) for result in results
    ):
        raise RequestError(
            Failure("wrong_variant", "the variant, a model or a table changed between slices; call again")
        )
    outputs = {output: _join([result.outputs[output] for result in results]) for output in last.outputs}
    defaults = sorted({table for result in results for table in result.defaults or ()}) or None
    return msgspec.structs.replace(last, id=name, outputs=outputs, defaults=defaults)


def _join(parts: list[Column]) -> Column:
    """A slice whose rows happen to be of equal length arrives as an array."""
    shapes = {part.shape[1:] for part in parts if isinstance(part, np.ndarray)}
    axes = [part.axis for part in parts if isinstance(part, Ragged)]
    axes += [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if axes:
        parts = [part if isinstance(part, Ragged) else Ragged.from_array(part, axes[0]) for part in parts]
    return concatenate(parts)
